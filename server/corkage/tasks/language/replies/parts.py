"""The parts of a model's reply, and the collector that parsers hand them to."""

import json
import secrets
import string
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from corkage.errors import without_surrogates


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


class ToolCall(NamedTuple):
    id: str
    name: str
    # This is a JSON object.
    arguments: str


Part = Text | ToolCall


class Collector:
    """Collects parts. It drops the white space that only separates one kind of part from another."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self.parts: list[Part] = []
        self._tool_names, self._kind, self._space = tool_names, "content", ""

    def content(self, text: str) -> None:
        self._add("content", text)

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def separate(self) -> None:
        """Marks the end of a part."""
        self._kind, self._space = "", ""

    def end(self) -> None:
        if self._kind == "content" and self._space:
            self.parts.append(Text("content", self._space))

    def call(self, text: str, name: str | None = None) -> bool:
        """Whether the text is a call of a tool that was offered. Given the name, the text is only the arguments."""
        try:
            arguments: Any = json.loads(text)
            if name is None:
                name, arguments = arguments["name"], arguments.get("arguments", arguments.get("parameters", {}))
            # Some models write the arguments as OpenAI's API does, as JSON within a string.
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name not in self._tool_names or not isinstance(arguments, dict):
                return False
            written = without_surrogates(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        self.separate()
        self.parts.append(ToolCall(new_call_id(), name, written))
        return True

    def _add(self, kind: Literal["content", "reasoning"], text: str) -> None:
        if kind != self._kind:
            if not (text := text.lstrip()):
                return
            self._kind, self._space = kind, ""
        if visible := text.rstrip():
            self.parts.append(Text(kind, self._space + visible))
            self._space = ""
        self._space += text[len(visible) :]


def new_call_id() -> str:
    """Mistral's chat templates refuse any id but one of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
