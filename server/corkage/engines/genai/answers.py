"""One request within the continuous batching pipeline, and the replies that each step makes for it."""

from typing import Any

import openvino_genai as genai

from corkage.engines.genai.messages import CacheUse, Finish, TextRequest, Tokens
from corkage.errors import Overloaded, TooLong


class Answer:
    _handle: Any

    def __init__(self, request: TextRequest) -> None:
        self.request, self.is_stopped, self.has_ended = request, False, False
        self._sent: list[int] = []
        self._finish: Finish = "stop"

    def begin(self, handle: Any) -> None:
        """It may begin again, and with its seed it then repeats the tokens that were sent."""
        self._handle, self._generated = handle, 0
        # This says whether the last step has added a token to an answer that had begun.
        self.was_decoding = False

    def stop(self) -> None:
        """The next step frees its blocks of the cache, and ends it."""
        self._handle.stop()
        self.is_stopped = True

    @property
    def size(self) -> int:
        """About how many tokens it needs in the cache."""
        return (len(self.request.prompt) + len(self._sent)) * int(self.request.sampling.get("num_beams", 1))

    @property
    def is_scoring_prompt(self) -> bool:
        return self.request.scores_prompt and self._generated < len(self.request.prompt)

    @property
    def found_no_room(self) -> bool:
        return not self.is_stopped and self._handle.get_status() == genai.GenerationStatus.IGNORED

    def replies(self, cache: CacheUse) -> list[object]:
        self.has_ended = self._handle.get_status() != genai.GenerationStatus.RUNNING
        if self.found_no_room:
            return [TooLong("The request does not fit the model's cache or batch - shorten it, or raise cache_size")]
        outputs = []
        # Reading when nothing is ready would hang the process.
        while self._handle.can_read():
            outputs += self._handle.read().values()
        self.was_decoding = bool(outputs and self._generated) and not self.is_scoring_prompt
        if "num_beams" in self.request.sampling:
            # Beams come only at the end, and all of them.
            best = sorted(outputs, key=lambda beam: -beam.score)[: self.request.sampling["num_return_sequences"]]
            return [
                Tokens(rank, beam.generated_ids, beam.generated_log_probs, cache, _finish_of(beam))
                for rank, beam in enumerate(best)
            ]
        if (tokens := self._new_tokens(outputs, cache)) is None:
            self.stop()
            return [Overloaded("The server is overloaded - the model's cache was full, and the answer is lost")]
        # The library cannot limit a vision model's answer and its context at once.
        takes_text = isinstance(self.request.prompt, str)
        if self.has_ended:
            prompt_tokens = self._handle.get_perf_metrics().get_num_input_tokens() if takes_text else None
            return [tokens._replace(finish=self._finish, prompt_tokens=prompt_tokens)]
        if takes_text and self._generated >= self.request.max_tokens:
            self._finish = "length"
            self.stop()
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
