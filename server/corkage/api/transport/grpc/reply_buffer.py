"""Keeps a stream that its client has stopped reading from holding up the other calls of its connection.

h2corn gives a connection one buffer of 2 MiB for all its replies, and lets sends in strictly in turn. It does not say
whose bytes lie there, so that has to be told from how the sends went.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

log = logging.getLogger(__name__)

# With slices this small, even a slow network lets one in well within the time below.
SLICE_BYTES = 2**16
_PATIENCE_SECONDS = 2

# It resets a stream, which frees its part of the buffer.
EndStream = Callable[[], None]


class _Send(NamedTuple):
    # This is None for a unary call, whose reply every client reads.
    stream: EndStream | None
    size: int


class ReplyBuffer:
    """Watches the sends of one connection, for as long as that has a stream."""

    def __init__(self, client: str) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        # Each open stream has here how many bytes it has sent.
        self.streams: dict[EndStream, int] = {}
        # These are in the order in which they began.
        self._waiting: dict[object, _Send] = {}
        # These are the streams' sends that no later one has equalled in size, the latest last.
        self._unequalled: list[_Send] = []
        self._moved_at, self._turn = 0.0, asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None

    async def watch(self, start: Callable[[], Awaitable[None]], stream: EndStream | None, size: int) -> None:
        if not self._waiting:
            self._moved_at = self._loop.time()
        elif not self._timer:
            self._timer = self._loop.call_later(_PATIENCE_SECONDS, self._check)
        self._waiting[key := object()] = send = _Send(stream, size)
        try:
            # One at a time, since the order in which they get in would otherwise not show.
            async with self._turn:
                await start()
        finally:
            del self._waiting[key]
        self._moved_at = self._loop.time()
        if stream in self.streams:
            while self._unequalled and self._unequalled[-1].size <= size:
                self._unequalled.pop()
            self._unequalled.append(send)
            self.streams[stream] += size

    def _check(self) -> None:
        """A stream that waits alone harms nobody, and may go on waiting."""
        self._timer = None
        if len(self._waiting) < 2:
            return
        if self._loop.time() - self._moved_at >= _PATIENCE_SECONDS * 0.99 and (end := self._unread_stream()):
            log.warning("A gRPC stream of %s is reset, since it is not read and holds up other calls", self._client)
            del self.streams[end]
            self._moved_at = self._loop.time()
            end()
        left = self._moved_at + _PATIENCE_SECONDS - self._loop.time()
        self._timer = self._loop.call_later(left if left > 0 else _PATIENCE_SECONDS, self._check)

    def _unread_stream(self) -> EndStream | None:
        first = next(iter(self._waiting.values()))
        # Had the last send of that size been read, its room would be free again, and the waiting one would have got in.
        latest_first = self._unequalled[::-1]
        likely = [send.stream for send in [*(each for each in latest_first if each.size >= first.size), *latest_first]]
        # Every client takes about this much without reading it.
        suspects = [stream for stream, sent in self.streams.items() if sent > SLICE_BYTES]
        return next((stream for stream in [*likely, *suspects] if stream in suspects), None)
