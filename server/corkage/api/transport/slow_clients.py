"""Gives up on clients that stall in mid-request. One timer serves them all, since most are done before it fires."""

import asyncio
import time
from collections.abc import Callable

from corkage.errors import TooSlow

# A transport that can see it starts a client's time anew whenever this much more has moved.
PROGRESS_BYTES = 2**16

GiveUp = Callable[[], object]


class SlowClients:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # In the order of their deadlines.
        self._deadlines: dict[GiveUp, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, give_up: GiveUp) -> None:
        """Calls it after the timeout, unless it is forgotten or watched anew by then."""
        self._deadlines.pop(give_up, None)
        self._deadlines[give_up] = time.monotonic() + self._timeout
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._sweep)

    def forget(self, give_up: GiveUp) -> None:
        self._deadlines.pop(give_up, None)

    def refusal(self) -> TooSlow:
        return TooSlow(f"The request came too slowly - it stalled for {self._timeout:g} s (--client_timeout_seconds)")

    def _sweep(self) -> None:
        now, loop = time.monotonic(), asyncio.get_running_loop()
        for give_up in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[give_up]
            give_up()
        earliest = next(iter(self._deadlines.values()), None)
        self._timer = None if earliest is None else loop.call_later(max(earliest - now, 0.05), self._sweep)
