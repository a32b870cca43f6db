"""Finds what a template leaves out of a chat, by giving it a copy in which every text ends in a number of its own."""

import re
import secrets
from typing import Any, Literal, NamedTuple

from corkage.runtime.turns import Interruptible
from corkage.tasks.language.chats.messages import INSTRUCTING, Draft, Turn

Kind = Literal["instructions", "text", "call", "result", "tool"]

# Digits come through every change of case and every escape.
_PREFIX = str(10**15 + secrets.randbelow(9 * 10**15))
_NUMBER = re.compile(_PREFIX + r"(\d{6})")
_KINDS: dict[str, Kind] = {**dict.fromkeys(INSTRUCTING, "instructions"), "tool": "result"}


class Item(NamedTuple):
    kind: Kind
    # This is the message's role, or the name of the tool.
    name: str
    # This is the place of the message or the tool.
    place: int

    def __str__(self) -> str:
        if self.kind == "tool":
            return f"the tool {self.name!r}"
        return f"{'a tool call in ' * (self.kind == 'call')}message {self.place + 1}, whose role is {self.name}"


class Numbering:
    """Reasoning, and the text beside a tool call, get no number. Many models were trained on histories without them."""

    def __init__(self) -> None:
        self._items: dict[str, Item] = {}

    @property
    def added_characters(self) -> int:
        return len(self._items) * (len(_PREFIX) + 6)

    def copy_of(self, draft: Draft) -> Interruptible[Draft]:
        messages = []
        for place, message in enumerate(draft.messages):
            messages.append(self._message(message, place))
            yield
        functions = [
            each | {"name": self._numbered(each["name"], Item("tool", each["name"], place))}
            for place, each in enumerate(draft.functions)
        ]
        return Draft(messages, functions)

    def missing_from(self, prompt: str) -> list[Item]:
        found = set(_NUMBER.findall(prompt))
        return [item for number, item in self._items.items() if number not in found]

    def _message(self, message: Turn, place: int) -> Turn:
        item = Item("call" if message.calls else _KINDS.get(message.role, "text"), message.role, place)
        if not message.calls:
            return message._replace(parts=[self._if_text(part, item) for part in message.parts])
        calls = [
            call._replace(name=self._numbered(call.name, item), arguments=self._if_text(call.arguments, item))
            for call in message.calls
        ]
        return message._replace(calls=calls)

    def _if_text(self, value: Any, item: Item) -> Any:
        return self._numbered(value, item) if isinstance(value, str) and value and not value.isspace() else value

    def _numbered(self, text: str, item: Item) -> str:
        self._items[number := f"{len(self._items):06}"] = item
        return text + _PREFIX + number
