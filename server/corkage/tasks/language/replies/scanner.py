"""Lets a parser be written as if it had the whole text, although the text comes in pieces."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

Result = TypeVar("Result")
# A step yields whenever it needs more text. Call it with `yield from`.
Step = Generator[None, None, Result]


def partial_marker_at(text: str, markers: Iterable[str]) -> int:
    """Where the text's end begins to spell one of the markers, or else the text's length."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < earliest and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        earliest = at if 0 <= at < earliest else earliest
    return earliest


class TextScanner:
    """The text that has not been read yet. What a step gives never depends on where the pieces were cut."""

    def __init__(self) -> None:
        self.text, self.has_ended = "", False

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Step[str | None]:
        """Hands the text before the first marker to the sink, and takes the marker. At the end it gives None."""
        while True:
            if found := [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]:
                at, marker = min(found)
                sink(self._cut(at))
                return self._cut(len(marker))
            sink(self._cut(len(self.text) if self.has_ended else partial_marker_at(self.text, markers)))
            if self.has_ended:
                return None
            yield

    def take(self, marker: str) -> Step[str]:
        """The marker with the space before it, if it comes next. Otherwise nothing is taken."""
        while not (rest := self.text.lstrip()).startswith(marker):
            if self.has_ended or not marker.startswith(rest):
                return ""
            yield
        return self._cut(len(self.text) - len(rest) + len(marker))

    def json_object(self) -> Step[str]:
        """From a brace that comes next up to the one that closes it, or to the end. It need not be valid JSON."""
        pieces = [(yield from self.take("{"))]
        depth, in_string, is_escaped = int(bool(pieces[0])), False, False
        while depth:
            length = 0
            for character in self.text:
                length += 1
                if in_string:
                    in_string, is_escaped = is_escaped or character != '"', character == "\\" and not is_escaped
                else:
                    in_string, depth = character == '"', depth + (character == "{") - (character == "}")
                    if not depth:
                        break
            pieces.append(self._cut(length))
            if not depth or self.has_ended:
                break
            yield
        return "".join(pieces)

    def _cut(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken
