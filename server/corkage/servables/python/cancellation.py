"""Lets the other side of a channel give up a call that is being answered."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from corkage.runtime.children.channel import Message
from corkage.servables.python import protocol

_CANCELLED = Message((protocol.CANCELLED,))


class CancellableCalls:
    """Each call runs in a task of its own, and is known by the number that its caller has given it."""

    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[Any]] = {}

    async def run(self, number: int, work: Awaitable[Message]) -> Message:
        """A cancelled call is answered too, once it has ended. Whatever it has made by then may be half done."""
        task = asyncio.current_task()
        assert task
        self._tasks[number] = task
        try:
            reply = await work
        except asyncio.CancelledError:
            if number in self._tasks or task.uncancel():
                raise
            return _CANCELLED
        finally:
            is_wanted = self._tasks.pop(number, None) is not None
        return reply if is_wanted else _CANCELLED

    def cancel(self, number: int) -> Message:
        """The call may have ended already."""
        if task := self._tasks.pop(number, None):
            task.cancel()
        return _CANCELLED
