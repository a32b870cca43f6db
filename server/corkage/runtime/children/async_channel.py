"""A channel on an event loop, over which many calls may be under way at once."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from corkage.runtime.children.channel import Channel, Message, Origin
from corkage.runtime.threads import offload_if_large


class AsyncChannel:
    """Hands each message to `on_message`, and calls `on_end` once nothing more can be read."""

    def __init__(
        self, channel: Channel, on_message: Callable[[Origin, Message], None], on_end: Callable[[], object]
    ) -> None:
        self._channel, self._on_message, self._on_end = channel, on_message, on_end
        self._loop, self._sending = asyncio.get_running_loop(), asyncio.Lock()
        self._socket = channel.connection
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read)

    async def send(self, call: int, message: Message) -> None:
        """If this is cancelled, half a message may have gone, and the channel is of no further use."""
        async with self._sending:
            if self._socket.fileno() < 0:
                return
            # The reader learns that the other side has gone, too, and it knows what to do about that.
            with suppress(ConnectionError):
                size = sum([tensor.nbytes for tensor in message.tensors])
                is_sent = await offload_if_large(size, self._channel.start_sending, call, message)
                while not is_sent:
                    await self._writable()
                    is_sent = self._channel.send_more()

    async def _writable(self) -> None:
        writable = asyncio.Event()
        self._loop.add_writer(self._socket, writable.set)
        try:
            await writable.wait()
        finally:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            received = self._channel.receive_some()
        except BlockingIOError:
            return
        except Exception:  # The other side has exited, or is writing something else to the socket.
            self._loop.remove_reader(self._socket)
            self._on_end()
            return
        for origin, message in received:
            self._on_message(origin, message)

    async def close(self) -> None:
        self._loop.remove_reader(self._socket)
        # This ends a send that waits for room.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        async with self._sending:
            self._channel.close()


async def answer_concurrently(channel: Channel, answer: Callable[[Message], Awaitable[Message]]) -> None:
    """Answers each call in a task of its own, until the other side has gone or a reply cannot be sent."""
    ended, replying = asyncio.Event(), set[asyncio.Task[None]]()

    async def reply(call: int, unanswered: list[Message]) -> None:
        try:
            # The request is dropped first, so that its reply can tell the caller that its memory is free.
            await link.send(call, await answer(unanswered.pop()))
        except Exception:
            logging.getLogger(__name__).exception("A reply to another process cannot be sent")
            ended.set()

    def start_reply(origin: Origin, message: Message) -> None:
        replying.add(task := asyncio.create_task(reply(origin.call, [message])))
        task.add_done_callback(replying.discard)

    link = AsyncChannel(channel, start_reply, ended.set)
    try:
        await ended.wait()
    finally:
        for task in replying:
            task.cancel()
        await link.close()
