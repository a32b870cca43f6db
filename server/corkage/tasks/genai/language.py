"""Continuous batching: each step adds a token to every running answer, and requests come and go between steps."""

import selectors
import socket
from typing import Any

import numpy as np

from corkage.devices.targets import CPU
from corkage.errors import InvalidRequest, TooLong
from corkage.runtime.process import map_large_buffers, return_freed_memory
from corkage.tasks.genai.answers import NO_ROOM, Answer
from corkage.tasks.genai.cache_budget import BLOCK_TOKENS, CacheBudget, FixedBudget
from corkage.tasks.genai.callers import Caller, GenerativeEngine, generation_failure, library_message
from corkage.tasks.genai.grammars import GrammarPace
from corkage.tasks.genai.messages import Launch, TextOrder
from corkage.tasks.genai.pipeline import DEFAULT_LIMIT, BatchingPipeline

# A core is fully used by this many tokens. More prompts in a step would only make each wait for all the others.
_TOKENS_A_CORE = 32
# An answer begins only while this share of the largest cache would hold all, since the running ones still grow. A
# request's further answers get less of it, which leaves room for other callers.
_SHARE_FOR_FIRST, _SHARE_FOR_FURTHER = 0.9, 0.7
# The library never frees a compiled grammar. After this many the process is replaced as soon as it is idle, and after
# four times as many it takes no more requests.
MOST_GRAMMARS = 512


class LanguageEngine(GenerativeEngine):
    """A language model, which may also take images."""

    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._pipeline = pipeline = BatchingPipeline(launch, properties)
        self._prompt_tokens_a_step = pipeline.tokens_a_step
        if launch.target == CPU:
            self._prompt_tokens_a_step = min(self._prompt_tokens_a_step, _TOKENS_A_CORE * launch.options.cores)
        self._selector = selectors.DefaultSelector()
        self._waiting: dict[Caller, Answer] = {}
        self._running: dict[Caller, Answer] = {}
        self._admissions, self._has_freed_blocks, self._grammars = 0, False, GrammarPace()
        # About this many tokens of the running answers' prompts have yet to be computed.
        self._backlog = 0
        self.traits = {name: getattr(pipeline, name) for name in ("slots", "takes_images", "stop_ids", "penalties")}
        # The first steps build the kernels, and show whether the model runs at all.
        prompt = "a" if pipeline.takes_images else np.zeros(2, np.int64)
        handle = pipeline.add(TextOrder(prompt, (), 4, {"ignore_eos": True}, None))
        for _ in range(3):
            pipeline.step()
        # So far it uses one block, which on other devices has half as many tokens.
        block_bytes = pipeline.cache_use.used_bytes * (1 if launch.target == CPU else 2)
        handle.cancel()
        pipeline.step()
        self._cache_use = pipeline.cache_use
        can_count_blocks = not (pipeline.takes_images or pipeline.has_linear_attention)
        # On other devices, the library itself stops the cache from growing where their memory ends.
        self._budget: CacheBudget | None = None
        if launch.settings.cache_size:
            self._budget = FixedBudget(block_bytes) if can_count_blocks else None
        elif launch.target == CPU:
            pipeline.is_grown_by_hand = can_count_blocks
            self._budget = CacheBudget(block_bytes if can_count_blocks else None)
            map_large_buffers()
        self._note_cache_use()

    def serve(self, listener: socket.socket) -> str | None:
        self._selector.register(listener, selectors.EVENT_READ)
        while self._selector.get_map() or self._running:
            self._listen(listener)
            self._stop_abandoned()
            self._relieve_cache()
            self._admit_some()
            if self._running:
                try:
                    self._step()
                except Exception as error:
                    for caller in self._running:
                        caller.send(generation_failure(error))
                    return None
                self._deliver()
            self._retire_if_due(listener)
        return f"has compiled {self._grammars.compiled} grammars, and is replaced to free their memory"

    def _retire_if_due(self, listener: socket.socket) -> None:
        """Requests that are no longer accepted wait for the next process."""
        connections = self._selector.get_map()
        if self._grammars.compiled >= MOST_GRAMMARS * (4 if len(connections) > 1 else 1) and listener in connections:
            self._selector.unregister(listener)

    def _step(self) -> None:
        size, growth = self._cache_use.total_bytes, None
        if self._budget and not self._is_scoring_prompt:
            blocks = self._budget.blocks_to_grow_to(self._tokens_of_next_step)
            growth = self._pipeline.grow(blocks) if blocks else None
        self._pipeline.step()
        self._cache_use = self._pipeline.cache_use
        if growth:
            growth.cancel()
        if self._cache_use.total_bytes != size:
            return_freed_memory()

    @property
    def _is_scoring_prompt(self) -> bool:
        return any(answer.is_scoring_prompt for answer in self._running.values())

    @property
    def _sequences(self) -> int:
        return sum(answer.request.sequences for answer in self._running.values())

    @property
    def _tokens_of_next_step(self) -> int:
        """The most that it can add to the cache, where any sequence may begin a block."""
        return min(self._backlog, self._pipeline.tokens_a_step) + BLOCK_TOKENS * self._sequences

    def _admit_some(self) -> None:
        # The library scores a prompt from another answer's rows if the two share a step, so such a prompt runs alone.
        if not self._waiting or self._is_scoring_prompt:
            return
        self._grammars.next_step()
        for caller, answer in sorted(self._waiting.items(), key=lambda each: each[1].turn):
            request = answer.request
            if self._backlog >= self._prompt_tokens_a_step or self._is_scoring_prompt:
                return
            if (request.scores_prompt and self._running) or self._may_collide(answer):
                continue
            if self._budget and not self._budget.could_hold(answer.size + self._budget.reserved_for(request)):
                caller.send(NO_ROOM)
                self._drop(caller)
            elif not self._running or self._has_room_for(answer):
                if self._grammars.admits(request.grammar):
                    self._admit(caller)
            elif not request.rank:
                return

    def _may_collide(self, answer: Answer) -> bool:
        blocks = self._pipeline.shared_blocks
        others = [each.prompt for each in self._running.values() if each.may_fill_shared_block]
        return bool(blocks and others and blocks.may_collide(answer.prompt, others))

    def _has_room_for(self, answer: Answer) -> bool:
        if (sequences := self._sequences + answer.request.sequences) > self._pipeline.slots:
            return False
        if not (budget := self._budget):
            return True
        reserved = sum(budget.reserved_for(each.request) for each in (answer, *self._running.values()))
        share = _SHARE_FOR_FURTHER if answer.request.rank else _SHARE_FOR_FIRST
        # Without a spare block for each sequence, two answers could make each other give way for ever.
        return budget.has_room(self._backlog + answer.size + reserved + BLOCK_TOKENS * sequences, share)

    def _can_interrupt(self, answer: Answer) -> bool:
        """The library lists a block in the prefix cache before it is computed, and keeps it there if it never is."""
        return not (answer.is_prefilling and self._pipeline.shared_blocks)

    def _stop_abandoned(self) -> None:
        for answer in self._running.values():
            if answer.is_abandoned and self._can_interrupt(answer):
                answer.stop()

    def _relieve_cache(self) -> None:
        """Where the running answers have outgrown the largest cache, the last to come gives way."""
        answers = self._running.values()
        if not self._budget or not answers or self._budget.has_room(self._tokens_of_next_step):
            return
        # The library's figure still counts an answer in the step that frees its blocks.
        if self._has_freed_blocks or any(answer.is_stopped for answer in answers):
            return
        if not (candidates := [each for each in self._running.items() if self._can_interrupt(each[1])]):
            return
        caller, answer = max(candidates, key=lambda each: (each[1].can_resume, each[1].turn))
        if len(answers) > 1:
            answer.give_way()
        elif answer.request.sequences > 1 or not self._budget.holds_lone_sequence(answer.size):
            caller.send(NO_ROOM)
            answer.stop()

    def _listen(self, listener: socket.socket) -> None:
        """Takes in the requests that have come, and drops those that were given up. It waits if there is no work."""
        # A pass accepts one connection and reads it in the next. The bound keeps a flood from stopping the steps.
        for _ in range(DEFAULT_LIMIT):
            is_idle = not (self._running or self._waiting) and self._selector.get_map()
            if not (events := self._selector.select(None if is_idle else 0)):
                return
            for key, _ in events:
                if (caller := key.data) is None:
                    caller = Caller(listener)
                    self._selector.register(caller.connection, selectors.EVENT_READ, caller)
                elif answer := self._running.get(caller):
                    answer.is_abandoned = True
                    self._selector.unregister(caller.connection)
                elif caller in self._waiting or (request := caller.receive()) is None:
                    self._drop(caller)
                else:
                    # A request's many answers take turns with those of callers who come later.
                    self._waiting[caller] = Answer(request, turn=self._admissions + request.rank)

    def _admit(self, caller: Caller) -> None:
        answer = self._waiting.pop(caller)
        try:
            answer.begin(self._pipeline.add)
            self._running[caller] = answer
            self._admissions, self._backlog = self._admissions + 1, self._backlog + answer.size
            answer.backlog = self._backlog
            return
        except Exception as error:
            if "'max_length' must be greater" in str(error):
                detail = f"Expected: fewer than {self._pipeline.context} tokens; Actual: more, with its images"
                caller.send(TooLong(f"The prompt is too long - {detail}", "messages"))
            else:
                caller.send(InvalidRequest(f"The model refuses the request - {library_message(error)}"))
        self._drop(caller)

    def _deliver(self) -> None:
        sequences = self._sequences
        self._requeue_bystanders()
        for caller, answer in list(self._running.items()):
            for reply in answer.replies(self._cache_use):
                caller.send(reply)
            if answer.has_ended:
                self._drop(caller)
        computed = max(1, self._pipeline.tokens_a_step - sequences)
        for answer in self._running.values():
            answer.note_step(computed)
        is_prefilling = any(answer.is_prefilling for answer in self._running.values())
        self._backlog = max(0, self._backlog - computed) * is_prefilling
        self._has_freed_blocks = self._sequences < sequences
        self._note_cache_use()

    def _note_cache_use(self) -> None:
        if self._budget:
            self._budget.note(self._cache_use if self._running else self._cache_use._replace(used_bytes=0))

    def _requeue_bystanders(self) -> None:
        """A step that can compute nothing gives up every request, although only one was in the way."""
        given_up = [caller for caller, answer in self._running.items() if answer.found_no_room]
        # That one has either been stopped, or is too large for the whole cache.
        if given_up and not any(answer.is_stopped for answer in self._running.values()):
            given_up.remove(max(given_up, key=lambda caller: self._running[caller].size))
        given_up += [caller for caller, answer in self._running.items() if answer.gives_way]
        self._waiting |= {caller: self._running.pop(caller) for caller in given_up}

    def _drop(self, caller: Caller) -> None:
        self._waiting.pop(caller, None)
        self._running.pop(caller, None)
        if caller.connection in self._selector.get_map():
            self._selector.unregister(caller.connection)
        caller.close()
