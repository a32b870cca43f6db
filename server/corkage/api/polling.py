"""Keeps the event loop awake between the calls of a client that sends one right after another.

A core that falls asleep wakes slowly and with cold caches, which can take longer than a small inference does.
"""

import asyncio
import os
import time

# The loop polls for at most this long after a reply.
_SECONDS = 400e-6
# A request that comes that soon earns a point, and a later one loses several. Independent clients rarely get this many.
_POINTS_TO_POLL, _MOST_POINTS, _LOST_POINTS = 16, 48, 8


class Polling:
    def __init__(self, *, has_spare_core: bool) -> None:
        self._has_spare_core, self._loop = has_spare_core, asyncio.get_running_loop()
        self._until, self._points, self._is_polling = 0.0, 0, False

    def note_arrival(self) -> None:
        """While a request is under way, the core is left to its engine."""
        points = self._points + (1 if time.monotonic() < self._until else -_LOST_POINTS)
        self._points, self._until = min(max(points, 0), _MOST_POINTS), 0

    def note_idle(self) -> None:
        """The only request under way has been answered."""
        self._until = time.monotonic() + _SECONDS
        if self._points >= _POINTS_TO_POLL and self._has_spare_core and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        """The loop looks at its sockets without sleeping for as long as it has a callback to run."""
        self._is_polling = time.monotonic() < self._until
        if self._is_polling:
            # A thread that has been woken on this core, such as the transport's, must not wait for the polling to end.
            os.sched_yield()
            self._loop.call_soon(self._poll)
