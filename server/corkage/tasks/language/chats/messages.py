"""A chat's messages, whichever API they came through and whichever template they go to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

INSTRUCTING = ("system", "developer")


class PastCall(NamedTuple):
    id: str
    name: str
    # This is what the client's JSON holds, or its text if that is not JSON.
    arguments: Any


class Turn(NamedTuple):
    role: str
    # Each is a text, or the index of one of the chat's images.
    parts: Sequence[str | int] = ()
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[PastCall] = ()
    # A tool's result names the call that it answers.
    call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]


class Draft(NamedTuple):
    """What a prompt has to hold."""

    messages: Sequence[Turn]
    # Each is a function's object as the client wrote it.
    functions: Sequence[dict[str, Any]] = ()

    @property
    def images(self) -> list[int]:
        return [part for message in self.messages for part in message.parts if isinstance(part, int)]


def joined(*runs: Sequence[str | int], between: str) -> list[str | int]:
    """The parts of several messages as those of one, with texts that meet made into one text."""
    parts: list[list[str] | int] = []
    for run in runs:
        for index, part in enumerate(run):
            if isinstance(part, int):
                parts.append(part)
            elif not index and parts and isinstance(parts[-1], list):
                parts[-1].append(part)
            else:
                parts.append([part])
    return [part if isinstance(part, int) else between.join(part) for part in parts]
