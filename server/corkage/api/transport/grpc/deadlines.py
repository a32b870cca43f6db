"""Ends gRPC calls just ahead of their deadlines.

A client resets a call whose deadline passes, and h2corn closes a connection that has 200 resets within ten seconds.
A call that the server has ended first needs no reset.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Hashable

from corkage.errors import InvalidRequest, short_repr

_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# A call ends this share of its time early, and never more than these seconds.
_EARLY_SHARE, _MOST_EARLY_SECONDS = 0.1, 0.1
# That is too late if this many calls end at once, or if the server has just been too late for so many.
_MANY_CALLS, _TIMES_EARLIER, _RECENT_SECONDS = 32, 5, 10
# A search through a connection's calls is followed by a rest, so that searching takes a bounded share of the time.
_REST_SECONDS_PER_CALL = 2e-6

EndCall = Callable[[], None]


class Deadlines:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Each connection's calls are here with their timers, and with the times from which they may end in a crowd.
        self._calls: dict[Hashable, dict[EndCall, tuple[asyncio.TimerHandle, float]]] = {}
        self._late: Counter[Hashable] = Counter()
        self._next_search = 0.0

    def watch(self, connection: Hashable, end: EndCall, timeout: bytes) -> None:
        if not (match := _TIMEOUT.fullmatch(timeout)):
            raise InvalidRequest(f"Invalid grpc-timeout - Expected: digits and a unit; Actual: {short_repr(timeout)}")
        seconds = int(match[1]) * _SECONDS[match[2]]
        early = min(seconds * _EARLY_SHARE, _MOST_EARLY_SECONDS)
        earliest = seconds - _TIMES_EARLIER * early
        wait = earliest if self._late.get(connection, 0) >= _MANY_CALLS else seconds - early
        timer = self._loop.call_later(wait, self._pass, connection, end)
        self._calls.setdefault(connection, {})[end] = timer, time.monotonic() + earliest

    def forget(self, connection: Hashable, end: EndCall) -> None:
        if (calls := self._calls.get(connection)) and (watched := calls.pop(end, None)):
            watched[0].cancel()
            if not calls:
                del self._calls[connection]

    def note_reset(self, connection: Hashable, end: EndCall) -> None:
        """Only a reset near the deadline shows that the server was late."""
        if (watched := self._calls.get(connection, {}).get(end)) and time.monotonic() >= watched[1]:
            if connection not in self._late:
                self._loop.call_later(_RECENT_SECONDS, self._late.pop, connection)
            self._late[connection] += 1

    def _pass(self, connection: Hashable, end: EndCall) -> None:
        """In a crowd, the calls that would soon follow end with the first."""
        calls, now = self._calls[connection], time.monotonic()
        following = []
        if len(calls) >= _MANY_CALLS and now >= self._next_search:
            following = [each for each, (_, start) in calls.items() if start <= now]
            self._next_search = now + len(calls) * _REST_SECONDS_PER_CALL
        for each in dict.fromkeys([end, *following]):
            self.forget(connection, each)
            each()
