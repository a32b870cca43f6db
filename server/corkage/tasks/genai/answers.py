"""One request within the continuous batching pipeline, and the replies that each step makes for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from corkage.errors import Overloaded, TooLong
from corkage.tasks.genai.messages import COUNTING_PENALTIES, CacheUse, Finish, TextOrder, Tokens, seed_of
from corkage.tasks.genai.shared_blocks import Prompt, steps_until_listed

NO_ROOM = TooLong("The request does not fit the model's cache or batch - shorten it, or raise the memory or cache_size")


class Answer:
    _handle: Any

    def __init__(self, request: TextOrder, turn: int) -> None:
        """Of the answers that are waiting, the one with the lowest `turn` begins first."""
        self.request, self.turn, self.is_stopped, self.has_ended = request, turn, False, False
        self.is_abandoned = False
        self._sent: list[int] = []
        self._finish: Finish = "stop"
        # At most this many tokens, of its own prompt and of earlier ones, have yet to be computed before it answers.
        self.backlog = 0

    def begin(self, add: Callable[[TextOrder], Any]) -> None:
        """It may begin again. Unless it can resume, its seed then makes it repeat the tokens that were sent."""
        request, self._generated = self.request, 0
        self._steps_until_listed = steps_until_listed(self.prompt)
        if self._sent and self.can_resume:
            self._generated = len(self._sent)
            request = request._replace(
                prompt=self.prompt,
                max_tokens=request.max_tokens - self._generated,
                sampling=request.sampling | {"rng_seed": seed_of(request.sampling["rng_seed"], self._generated)},
            )
        self._handle = add(request)
        self.is_prefilling, self.gives_way = True, False

    @property
    def prompt(self) -> Prompt:
        """What the library is given when the answer begins or resumes."""
        prompt = self.request.prompt
        return np.concatenate([prompt, self._sent]) if self._sent and self.can_resume else prompt

    @property
    def can_resume(self) -> bool:
        """Whether the library needs nothing but its tokens to go on with it."""
        request = self.request
        counts_tokens = any(request.sampling.get(key) for key in COUNTING_PENALTIES)
        return not (request.grammar or counts_tokens or request.is_limited_by_library or request.is_text)

    @property
    def may_fill_shared_block(self) -> bool:
        return self._steps_until_listed > 0

    def note_step(self, prompt_tokens: int) -> None:
        # Beams give nothing before their end, so only counting tells that their prompt has been computed.
        if self.request.sequences > 1:
            self.backlog -= prompt_tokens
            self.is_prefilling &= self.backlog > 0
        self._steps_until_listed -= not self.is_prefilling

    def give_way(self) -> None:
        """The next step frees its blocks of the cache, and it then has to begin again."""
        self._handle.cancel()
        self.gives_way = True

    def stop(self) -> None:
        """The next step frees its blocks of the cache, and ends it."""
        self._handle.stop()
        self.is_stopped = True

    @property
    def size(self) -> int:
        """About how many tokens it needs in the cache."""
        return len(self.request.prompt) + len(self._sent)

    @property
    def is_scoring_prompt(self) -> bool:
        return self.request.scores_prompt and self._generated < len(self.request.prompt)

    @property
    def found_no_room(self) -> bool:
        return not self.is_stopped and self._handle.get_status() == genai.GenerationStatus.IGNORED

    def replies(self, cache: CacheUse) -> list[object]:
        self.has_ended = self._handle.get_status() != genai.GenerationStatus.RUNNING
        if self.found_no_room:
            return [NO_ROOM]
        outputs = []
        # Reading when nothing is ready would hang the process.
        while self._handle.can_read():
            outputs += self._handle.read().values()
        self.is_prefilling &= not outputs
        if self.request.sequences > 1:
            # Beams come only at the end, and all of them.
            best = sorted(outputs, key=lambda beam: -beam.score)[: self.request.sampling["num_return_sequences"]]
            return [
                Tokens(rank, beam.generated_ids, beam.generated_log_probs, cache, _finish_of(beam))
                for rank, beam in enumerate(best)
            ]
        if (tokens := self._new_tokens(outputs, cache)) is None:
            self.stop()
            return [Overloaded("The server is overloaded - the model's cache was full, and the answer is lost")]
        if self.has_ended:
            prompt_tokens = self._handle.get_perf_metrics().get_num_input_tokens() if self.request.is_text else None
            return [tokens._replace(finish=self._finish, prompt_tokens=prompt_tokens)]
        if self._generated >= self.request.max_tokens and not self.request.is_limited_by_library:
            self._finish = "length"
            self.stop()
            # A vision model tells the length of its prompt only after the next step.
            if not self.request.is_text:
                return [tokens._replace(finish="length")]
        return [tokens] if tokens.ids else []

    def _new_tokens(self, outputs: list[Any], cache: CacheUse) -> Tokens | None:
        """None if an answer that began again has not repeated itself."""
        tokens = Tokens(0, [], [], cache)
        for output in outputs:
            for token, log_probability in zip(output.generated_ids, output.generated_log_probs, strict=True):
                if self._generated == len(self._sent):
                    self._sent.append(token)
                    tokens.ids.append(token)
                    tokens.log_probabilities.append(log_probability)
                elif token != self._sent[self._generated]:
                    return None
                self._generated += 1
                self._finish = _finish_of(output)
        return tokens


def _finish_of(output: Any) -> Finish:
    return "length" if output.finish_reason == genai.GenerationFinishReason.LENGTH else "stop"
