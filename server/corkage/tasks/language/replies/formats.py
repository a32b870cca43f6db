"""How each family of models writes its tool calls and its reasoning, and a parser for each."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from corkage.tasks.language.replies.parts import Collector, Part
from corkage.tasks.language.replies.scanner import Step, TextScanner

THINK, THINK_END = "<think>", "</think>"
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def _read_hermes(scanner: TextScanner, parts: Collector) -> Step[None]:
    while opening := (yield from scanner.until(("<tool_call>",), parts.content)):
        call = yield from scanner.json_object()
        closing = yield from scanner.take("</tool_call>")
        if not parts.call(call):
            parts.content(opening + call + closing)


def _read_llama3(scanner: TextScanner, parts: Collector) -> Step[None]:
    """A call has no marker if it opens the reply."""
    while True:
        while call := (yield from scanner.json_object()):
            if not parts.call(call):
                parts.content(call)
                break
            yield from scanner.take(";")
        if not (yield from scanner.until(("<|python_tag|>",), parts.content)):
            return


def _read_mistral(scanner: TextScanner, parts: Collector) -> Step[None]:
    while opening := (yield from scanner.until(("[TOOL_CALLS]",), parts.content)):
        opening += yield from scanner.take("[")
        while parts.call(call := (yield from scanner.json_object())):
            opening = ""
            yield from scanner.take(",")
        if opening or call:
            parts.content(opening + call)
        else:
            yield from scanner.take("]")


def _read_harmony(scanner: TextScanner, parts: Collector) -> Step[None]:
    """gpt-oss writes a row of messages. The header of each names its channel, and for a call its recipient."""
    ends = ("<|end|>", "<|call|>", "<|return|>")
    while True:
        pieces: list[str] = []
        has_body = yield from scanner.until(("<|message|>",), pieces.append)
        header = "".join(pieces)
        if not has_body:
            # A header that was cut off says nothing, and text without any is the answer.
            return parts.content(header.partition("<|")[0])
        if recipient := _RECIPIENT.search(header):
            pieces.clear()
            yield from scanner.until(ends, pieces.append)
            if not parts.call(arguments := "".join(pieces), recipient[1]):
                parts.content(arguments)
        else:
            yield from scanner.until(ends, parts.reasoning if "<|channel|>analysis" in header else parts.content)


class ToolFormat(NamedTuple):
    read: Callable[[TextScanner, Collector], Step[None]]
    # These may be special tokens, which are otherwise left out of the text.
    markers: tuple[str, ...]
    # A call is `begin` with the tool's name in place of %s, its arguments, and `end`. `trigger` is how all begin.
    trigger: str
    begin: str
    end: str
    # It is None if a reply can have only one call.
    separator: str | None
    # These surround all the calls.
    opening: str = ""
    closing: str = ""


HERMES = ToolFormat(
    _read_hermes,
    ("<tool_call>", "</tool_call>"),
    trigger="<tool_call>",
    begin='<tool_call>\n{"name": "%s", "arguments": ',
    end="}\n</tool_call>",
    separator="\n",
)
HARMONY = ToolFormat(
    _read_harmony,
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    trigger="<|channel|>commentary to=",
    begin="<|channel|>commentary to=functions.%s <|constrain|>json<|message|>",
    end="",
    separator=None,
)
TOOL_FORMATS = {
    "hermes3": HERMES,
    "mistral": ToolFormat(
        _read_mistral,
        ("[TOOL_CALLS]",),
        trigger='{"name":',
        begin='{"name": "%s", "arguments": ',
        end="}",
        separator=", ",
        opening="[TOOL_CALLS][",
        closing="]",
    ),
    "gptoss": HARMONY,
    # Llama 3's templates refuse a history with two calls in one reply.
    "llama3": ToolFormat(
        _read_llama3, ("<|python_tag|>",), '{"name":', '{"name": "%s", "parameters": ', "}", separator=None
    ),
}


class ReplyFormat(NamedTuple):
    """What to look for in one reply."""

    tools: ToolFormat | None = None
    tool_names: Collection[str] = ()
    may_think: bool = False
    # Some templates write the opening tag themselves.
    is_thinking: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.tools.markers if self.tools else ()) + (THINK, THINK_END) * self.may_think


class ReplyParser:
    """Splits a reply into content, reasoning and tool calls, as its text comes. What is no valid call stays content."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._scanner, self._collector = TextScanner(), Collector(reply_format.tool_names)
        self._steps = _read_reply(reply_format, self._scanner, self._collector)

    def feed(self, text: str, *, is_last: bool = False) -> list[Part]:
        """The parts that this text completes."""
        self._scanner.text += text
        self._scanner.has_ended = is_last
        next(self._steps, None)
        parts, self._collector.parts = self._collector.parts, []
        return parts


def _read_reply(reply_format: ReplyFormat, scanner: TextScanner, parts: Collector) -> Step[None]:
    if reply_format.may_think and ((yield from scanner.take(THINK)) or reply_format.is_thinking):
        parts.separate()
        yield from scanner.until((THINK_END,), parts.reasoning)
    if reply_format.tools:
        yield from reply_format.tools.read(scanner, parts)
    else:
        yield from scanner.until((), parts.content)
    parts.end()
