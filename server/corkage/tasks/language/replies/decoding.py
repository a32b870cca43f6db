"""One answer's tokens, as they come, into its text and its parts."""

import codecs
from collections.abc import Container
from typing import Literal, NamedTuple

from corkage.tasks.genai.messages import Tokens
from corkage.tasks.language.replies.formats import ReplyFormat, ReplyParser
from corkage.tasks.language.replies.parts import Part, Text, ToolCall
from corkage.tasks.language.replies.stop_strings import StopStrings
from corkage.tasks.language.replies.vocabulary import Vocabulary
from corkage.tasks.language.sampling import Options

FinishReason = Literal["stop", "length", "tool_calls"]

# JSON has no infinity, and OpenAI's API writes this in its place.
_IMPOSSIBLE = -9999.0
_UTF8 = codecs.getincrementaldecoder("utf-8")


class TokenProbability(NamedTuple):
    token: bytes
    # The first token of a prompt has none.
    log_probability: float | None


class Delta(NamedTuple):
    """What is new in one of a request's answers."""

    choice: int
    parts: list[Part]
    probabilities: list[TokenProbability]
    finish: FinishReason | None


class Reading(NamedTuple):
    """How the answers to one prompt are read."""

    vocabulary: Vocabulary
    options: Options
    stop_ids: Container[int]
    # These tokens count, but give no text.
    hidden_ids: Container[int]
    reply: ReplyFormat
    drops_first_space: bool
    ends_at_first_call: bool
    # The engine sends this many tokens of the prompt first, with their probabilities.
    echoed_tokens: int = 0


class Decoder:
    def __init__(self, choice: int, reading: Reading) -> None:
        self._choice, self._reading, self._utf8 = choice, reading, _UTF8("replace")
        self._stops = StopStrings(reading.options.stop, keeps_stop=reading.options.include_stop_str_in_output)
        self._parser = ReplyParser(reading.reply) if reading.reply.markers else None
        self._echoed, self._drops_space = 0, reading.drops_first_space
        self.tokens = self.reasoning_tokens = 0
        self.log_probability = 0.0
        self.finish: FinishReason | None = None
        # The text is all that the model wrote, and the parts are what the client has been given.
        self.text: list[str] = []
        self.parts: list[Part] = []

    @property
    def met_stop_string(self) -> bool:
        return self._stops.has_stopped

    def add(self, tokens: Tokens) -> Delta:
        reading, known, probabilities = self._reading, len(self.parts), []
        for index, log_probability in zip(tokens.ids, tokens.log_probabilities, strict=True):
            token, log_probability = reading.vocabulary[index], max(_IMPOSSIBLE, log_probability)
            if self._echoed < reading.echoed_tokens:
                probabilities.append(TokenProbability(token, log_probability if self._echoed else None))
                self._echoed += 1
                continue
            self.tokens += 1
            self.log_probability += log_probability
            if index in reading.stop_ids and not reading.options.ignore_eos:
                continue
            if reading.options.wants_log_probabilities:
                probabilities.append(TokenProbability(token, log_probability))
            if index not in reading.hidden_ids:
                self._read(self._utf8.decode(token), is_last=False)
            if self.finish:
                break
        if tokens.finish and not self.finish:
            self._read(self._utf8.decode(b"", final=True), is_last=True)
            self.finish = self.finish or tokens.finish
        if self.finish == "stop" and any(isinstance(part, ToolCall) for part in self.parts):
            self.finish = "tool_calls"
        return Delta(self._choice, self.parts[known:], probabilities, self.finish)

    def _read(self, text: str, *, is_last: bool) -> None:
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        # A call's line breaks and braces are not the client's text, so with tools only the content is searched.
        if not self._reading.reply.tool_names:
            text = self._stops.feed(text, is_last=is_last)
            is_last |= self._stops.has_stopped
        self.text.append(text)
        parts = self._parser.feed(text, is_last=is_last) if self._parser else [Text("content", text)] * bool(text)
        if self._reading.reply.tool_names:
            parts = self._stops.feed_content(parts, is_last=is_last)
        if self._stops.has_stopped:
            self.finish = "stop"
        for part in parts:
            self.parts.append(part)
            if isinstance(part, Text) and part.kind == "reasoning":
                # Reasoning comes first.
                self.reasoning_tokens = self.tokens
            if self._reading.ends_at_first_call and isinstance(part, ToolCall):
                self.finish = "stop"
                return
