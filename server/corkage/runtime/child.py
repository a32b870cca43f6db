"""The server's side of a child process. Used only from the event loop."""

import asyncio
import os
import signal
from contextlib import suppress

from corkage.errors import CorkageError
from corkage.runtime.channel import Channel, Message, Origin
from corkage.runtime.process import describe_exit, start_module, use_only_spare_time
from corkage.runtime.threads import offload_if_large, run_blocking


class ChildEnded(CorkageError):
    """The text says how, and completes "the process ..."."""


class NeverSent(ChildEnded):
    """It ended while the call waited for its turn."""


class Child:
    """A process that answers one call at a time over a socket, and is killed if it hangs or answers out of turn."""

    def __init__(self, module: str, *descriptors: int) -> None:
        """The process inherits the descriptors, under the same numbers."""
        self._loop = asyncio.get_running_loop()
        self._process, ours = start_module(module, *descriptors)
        self._channel: Channel | None = Channel(ours)
        self._loop.add_reader(ours, self._read)
        self._turn = asyncio.Lock()
        self._call_number = 0
        self._reply: asyncio.Future[Message | None] | None = None
        self._ended_because: str | None = None
        self.ended = asyncio.create_task(self._wait_for_exit())

    @property
    def is_alive(self) -> bool:
        return self._ended_because is None and not self.ended.done()

    async def call(self, message: Message, timeout: float | None = None) -> Message:
        """Raises ChildEnded. Do not cancel it: a child that is left in mid-call has to be killed."""
        async with self._turn:
            channel = self._channel if self.is_alive else None
            reply = await self._exchange(channel, message, timeout) if channel else None
        if reply is None:
            raise (ChildEnded if channel else NeverSent)(await asyncio.shield(self.ended))
        return reply

    async def _exchange(self, channel: Channel, message: Message, timeout: float | None) -> Message | None:
        self._reply = self._loop.create_future()
        self._call_number += 1
        limit = timeout and self._loop.call_later(timeout, self.kill, f"did not answer within {timeout:g} s")
        try:
            with suppress(ConnectionError):
                size = sum([tensor.nbytes for tensor in message.tensors])
                rest = await offload_if_large(size, channel.start_sending, self._call_number, message)
                if rest:
                    await self._loop.sock_sendall(channel.connection, rest)
            return await self._reply
        except OSError as error:
            self.kill(f"could not be reached: {error.strerror}")
            return None
        except asyncio.CancelledError:
            self.kill("was stopped in mid-call")
            raise
        finally:
            self._reply = None
            if limit:
                limit.cancel()

    def lower_priority(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 10)

    def use_only_spare_time(self) -> None:
        use_only_spare_time(self._process.pid)

    def kill(self, because: str) -> None:
        if self.is_alive:
            self._ended_because = because
            self._kill_group()

    def _kill_group(self) -> None:
        """Whatever it has started goes with it."""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _read(self) -> None:
        assert self._channel
        try:
            received = self._channel.receive_some()
        except BlockingIOError:
            return
        except Exception:  # It has exited, or is writing something else to the socket.
            self._loop.remove_reader(self._channel.connection)
            # One that is exiting gets a moment to do so, which keeps its exit code.
            self._loop.call_later(1, self.kill, "closed its connection to the server")
            return
        if received is None:
            return
        origin, message = received
        if origin == Origin(self._call_number, self._process.pid) and self._reply and not self._reply.done():
            self._reply.set_result(message)
        else:
            # It may hold another caller's data, and nothing that follows it can be trusted.
            self._loop.remove_reader(self._channel.connection)
            self.kill("sent a reply that belongs to no call")

    async def _wait_for_exit(self) -> str:
        code = await run_blocking(self._process.wait)
        self._ended_because = self._ended_because or f"ended with {describe_exit(code)}"
        self._kill_group()
        channel, self._channel = self._channel, None
        assert channel
        self._loop.remove_reader(channel.connection)
        if self._reply and not self._reply.done():
            self._reply.set_result(None)
        async with self._turn:
            channel.connection.close()
        return self._ended_because
