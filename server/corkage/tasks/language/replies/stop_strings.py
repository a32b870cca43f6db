"""Ends a text at a stop string, wherever the tokens are cut."""

from collections.abc import Collection, Iterable

from corkage.tasks.language.replies.parts import Part, Text
from corkage.tasks.language.replies.scanner import partial_marker_at


class StopStrings:
    def __init__(self, stops: Collection[str], *, keeps_stop: bool) -> None:
        self._stops, self._keeps_stop, self._held = [stop for stop in stops if stop], keeps_stop, ""
        self.has_stopped = False

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        """The text that can be given out. What may be the start of a stop string is held back."""
        text = self._held + piece
        # The stop that ends first wins, as it would if the text came a character at a time.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, start), self.has_stopped = min(found), True
            return text[: end if self._keeps_stop else start]
        safe = len(text) if is_last else partial_marker_at(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def feed_content(self, parts: Iterable[Part], *, is_last: bool) -> list[Part]:
        """The parts that can be given out. Calls and reasoning pass unsearched, and each ends the content before it."""
        passed: list[Part] = []
        for part in parts:
            if isinstance(part, Text) and part.kind == "content":
                passed += _content(self.feed(part.text))
            else:
                passed += [*_content(self.feed("", is_last=True)), part]
            if self.has_stopped:
                return passed
        return passed + _content(self.feed("", is_last=is_last))


def _content(text: str) -> list[Part]:
    return [Text("content", text)] if text else []
