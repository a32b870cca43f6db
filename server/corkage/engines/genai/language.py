"""Continuous batching: each step adds a token to every running answer, and requests come and go between steps."""

import selectors
import socket
import time
from itertools import count
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from corkage.devices.targets import CPU
from corkage.engines.files import VISION_MODEL
from corkage.engines.genai.answers import Answer
from corkage.engines.genai.callers import Caller, Engine, generation_failure, library_message
from corkage.engines.genai.grammars import structured_output
from corkage.engines.genai.messages import CacheUse, Launch, TextRequest
from corkage.engines.genai.slow_grammars import SlowGrammars
from corkage.errors import InvalidRequest, TooLong

_DEFAULT_LIMIT = 256
# A core is fully used by this many tokens. More prompts in a step would only make each wait for all the others.
_TOKENS_A_CORE = 32
_UNLIMITED = 2**64 - 1
_ENDLESS = {"ignore_eos": True}


class LanguageEngine(Engine):
    """A language model, which may also take images."""

    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        settings, scheduler = launch.settings, genai.SchedulerConfig()
        self._context = settings.max_length
        self._slots = settings.max_num_seqs or _DEFAULT_LIMIT
        scheduler.dynamic_split_fuse = settings.dynamic_split_fuse is not False
        scheduler.enable_prefix_caching = settings.enable_prefix_caching is not False
        scheduler.max_num_batched_tokens = settings.max_num_batched_tokens or (
            _DEFAULT_LIMIT if scheduler.dynamic_split_fuse else self._context
        )
        scheduler.max_num_seqs = min(self._slots, scheduler.max_num_batched_tokens)
        scheduler.cache_size = settings.cache_size or 0
        scheduler.cache_interval_multiplier = settings.cache_interval_multiplier
        self._pipeline = genai.ContinuousBatchingPipeline(launch.path, scheduler, str(launch.target), properties)
        self._prompt_tokens_a_step = scheduler.max_num_batched_tokens
        if launch.target == CPU:
            self._prompt_tokens_a_step = min(self._prompt_tokens_a_step, _TOKENS_A_CORE * launch.options.cores)
        self._ids = count()
        self._selector = selectors.DefaultSelector()
        self._waiting: dict[Caller, Answer] = {}
        self._running: dict[Caller, Answer] = {}
        takes_images = (launch.path / VISION_MODEL).exists()
        stop_ids = self._pipeline.get_config().stop_token_ids
        self.traits = {"slots": self._slots, "takes_images": takes_images, "stop_ids": stop_ids}
        # The first steps build the kernels, and show whether the model runs at all.
        handle = self._add(TextRequest("a" if takes_images else np.zeros(2, np.int64), (), 4, _ENDLESS, None))
        self._slow_grammars = SlowGrammars([self._step() for _ in range(3)][-1])
        handle.cancel()
        self._pipeline.step()

    def serve(self, listener: socket.socket) -> None:
        self._selector.register(listener, selectors.EVENT_READ)
        while True:
            self._listen(listener)
            self._admit_some()
            if self._running:
                try:
                    seconds = self._step()
                except Exception as error:
                    for caller in self._running:
                        caller.send(generation_failure(error))
                    return
                self._deliver()
                self._end_slow_grammar(seconds)

    def _step(self) -> float:
        """Gives its time, without much of what other processes have taken from it."""
        started, used = time.perf_counter(), time.process_time()
        self._pipeline.step()
        return min(time.perf_counter() - started, time.process_time() - used)

    def _admit_some(self) -> None:
        # The library scores a prompt from another answer's rows if the two share a step, so such a prompt runs alone.
        if not self._waiting or any(answer.is_scoring_prompt for answer in self._running.values()):
            return
        room = self._prompt_tokens_a_step
        for caller, answer in list(self._waiting.items()):
            if room <= 0 or len(self._running) >= self._slots:
                return
            if not (answer.request.scores_prompt and self._running):
                room = 0 if answer.request.scores_prompt else room - len(answer.request.prompt)
                self._admit(caller)

    def _end_slow_grammar(self, step_seconds: float) -> None:
        culprit = self._slow_grammars.culprit(self._running.values(), step_seconds)
        for caller, answer in self._running.items() if culprit else ():
            if answer is culprit:
                text = "Invalid pattern - it can match a text in so many ways that each token takes too long"
                caller.send(InvalidRequest(f"{text}; avoid a repetition within a repetition"))
                answer.stop()

    def _listen(self, listener: socket.socket) -> None:
        """Takes in the requests that have come, and drops those that were given up. It waits if there is no work."""
        # A pass accepts one connection and reads it in the next. The bound keeps a flood from stopping the steps.
        for _ in range(_DEFAULT_LIMIT):
            if not (events := self._selector.select(0 if self._running or self._waiting else None)):
                return
            for key, _ in events:
                if (caller := key.data) is None:
                    caller = Caller(listener)
                    self._selector.register(caller.connection, selectors.EVENT_READ, caller)
                elif answer := self._running.get(caller):
                    answer.stop()
                    self._selector.unregister(caller.connection)
                elif caller in self._waiting or (request := caller.receive()) is None:
                    self._drop(caller)
                else:
                    self._waiting[caller] = Answer(request)

    def _admit(self, caller: Caller) -> None:
        answer = self._waiting.pop(caller)
        try:
            answer.begin(self._add(answer.request))
            self._running[caller] = answer
            return
        except Exception as error:
            if "'max_length' must be greater" in str(error):
                detail = f"Expected: fewer than {self._context} tokens; Actual: more, with its images"
                caller.send(TooLong(f"The prompt is too long - {detail}", "messages"))
            else:
                caller.send(InvalidRequest(f"The model refuses the request - {library_message(error)}"))
        self._drop(caller)

    def _add(self, request: TextRequest) -> Any:
        config = self._pipeline.get_config()
        # The model's own file may ask for things that the server has not planned for, such as beams.
        config.update_generation_config(
            apply_chat_template=False, num_beams=1, num_return_sequences=1, min_new_tokens=0, stop_strings=set()
        )
        config.max_length, config.max_new_tokens = _UNLIMITED, request.max_tokens
        for name, value in request.sampling.items():
            setattr(config, name, value)
        if request.grammar:
            config.structured_output_config = structured_output(request.grammar)
        if not isinstance(request.prompt, str):
            return self._pipeline.add_request(next(self._ids), ov.Tensor(request.prompt[None].astype(np.int64)), config)
        # Only the library knows how many tokens the images take. It heeds the context only if there is no other limit.
        config.max_length, config.max_new_tokens = self._context, _UNLIMITED
        images = [ov.Tensor(np.array(image, order="C")) for image in request.images]
        return self._pipeline.add_request(next(self._ids), request.prompt, images, config)

    def _deliver(self) -> None:
        metrics = self._pipeline.get_metrics()
        cache = CacheUse(round(metrics.cache_size_in_bytes * metrics.cache_usage / 100), metrics.cache_size_in_bytes)
        self._requeue_bystanders()
        for caller, answer in list(self._running.items()):
            for reply in answer.replies(cache):
                caller.send(reply)
            if answer.has_ended:
                self._drop(caller)

    def _requeue_bystanders(self) -> None:
        """A step that can compute nothing gives up every request, although only one was in the way."""
        given_up = [caller for caller, answer in self._running.items() if answer.found_no_room]
        # That one has either been stopped, or is too large for the whole cache.
        if given_up and not any(answer.is_stopped for answer in self._running.values()):
            given_up.remove(max(given_up, key=lambda caller: self._running[caller].size))
        if given_up:
            self._waiting = {caller: self._running.pop(caller) for caller in given_up} | self._waiting

    def _drop(self, caller: Caller) -> None:
        self._waiting.pop(caller, None)
        self._running.pop(caller, None)
        if caller.connection in self._selector.get_map():
            self._selector.unregister(caller.connection)
        caller.close()
