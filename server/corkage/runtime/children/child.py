"""The server's side of a child process. Used only from the event loop."""

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from itertools import count
from typing import Self

from corkage.errors import CorkageError
from corkage.runtime.children.async_channel import AsyncChannel
from corkage.runtime.children.channel import Channel, Message, Origin
from corkage.runtime.process import Program, describe_exit, start_program, use_only_spare_time
from corkage.runtime.threads import run_blocking


class ChildFailed(CorkageError):
    """The text says how, and completes "the process ..."."""

    @property
    def reason(self) -> str:
        """What a call has raised, where it goes without saying that this was in another process."""
        return str(self).removeprefix("failed: ")


class ChildEnded(ChildFailed):
    """It has crashed, or has been killed."""


class NeverSent(ChildEnded):
    """It ended while the call waited for its turn."""


def told(failure: ChildFailed | OSError) -> str:
    """It completes "the process ...", also if the system would not start one."""
    return f"failed: {failure.strerror}" if isinstance(failure, OSError) else str(failure)


class Child:
    """A process that answers calls over a socket, and is killed if it hangs or answers what nobody asked."""

    def __init__(self, program: str | Program, *descriptors: int) -> None:
        """The process inherits the descriptors, under the same numbers."""
        self._loop = asyncio.get_running_loop()
        self._process, self._socket = start_program(program, *descriptors)
        self._channel = AsyncChannel(Channel(self._socket), self._deliver, self.note_disconnection)
        self._turn: AbstractAsyncContextManager[None] = asyncio.Lock()
        self._call_numbers = count(1)
        self._replies: dict[int, asyncio.Future[Message | None]] = {}
        self._ended_because: str | None = None
        self.ended = asyncio.create_task(self._wait_for_exit())

    @property
    def is_alive(self) -> bool:
        return self._ended_because is None and not self.ended.done()

    def allow_concurrent_calls(self) -> None:
        """Otherwise each call is sent only once the last has been answered."""
        self._turn = nullcontext()

    async def call(self, message: Message, timeout: float | None = None) -> Message:
        """Raises ChildEnded. Do not cancel it: a child that is left in mid-call has to be killed."""
        async with self._turn:
            was_sent = self.is_alive
            reply = await self._exchange(message, timeout) if was_sent else None
        if reply is None:
            raise (ChildEnded if was_sent else NeverSent)(await asyncio.shield(self.ended))
        return reply

    async def _exchange(self, message: Message, timeout: float | None) -> Message | None:
        number = next(self._call_numbers)
        reply: asyncio.Future[Message | None] = self._loop.create_future()
        self._replies[number] = reply
        limit = timeout and self._loop.call_later(timeout, self.kill, f"did not answer within {timeout:g} s")
        try:
            await self._channel.send(number, message)
            return await reply
        except OSError as error:
            self.kill(f"could not be reached: {error.strerror}")
            return None
        except asyncio.CancelledError:
            self.kill("was stopped in mid-call")
            raise
        finally:
            del self._replies[number]
            if limit:
                limit.cancel()

    def hand_over(self, descriptor: int) -> None:
        """For a child that takes no calls, but only descriptors."""
        with suppress(OSError):
            socket.send_fds(self._socket, [b"."], [descriptor])

    def lower_priority(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 10)

    def use_only_spare_time(self) -> None:
        use_only_spare_time(self._process.pid)

    def kill(self, because: str) -> None:
        if self.is_alive:
            self._ended_because = because
            self._kill_group()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill("has done its work")
        await asyncio.shield(self.ended)

    @contextmanager
    def killed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.kill("failed to start")
            raise

    def _kill_group(self) -> None:
        """Whatever it has started goes with it."""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _deliver(self, origin: Origin, message: Message) -> None:
        reply = self._replies.get(origin.call) if origin.process == self._process.pid else None
        if not reply or reply.done():
            # It may hold another caller's data, and nothing that follows it can be trusted.
            self.kill("sent a reply that belongs to no call")
        elif self.is_alive:
            reply.set_result(message)

    def note_disconnection(self) -> None:
        # One that is exiting gets a moment to do so, which keeps its exit code.
        self._loop.call_later(1, self.kill, "closed its connection to the server")

    async def _wait_for_exit(self) -> str:
        code = await run_blocking(self._process.wait)
        self._ended_because = self._ended_because or f"ended with {describe_exit(code)}"
        self._kill_group()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(None)
        await self._channel.close()
        return self._ended_because
