"""Splits the time of a graph's node into its wait and its run."""

import time
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from typing import TypeVar

from corkage.telemetry.counters import NodeCounts

Result = TypeVar("Result")


class NodeTimer:
    """Times one call of a node. Whatever queue the call passes through adds its wait here."""

    def __init__(self, counts: NodeCounts, waited: float, requests: int) -> None:
        """`waited` is how long the node's inputs lay ready while it was busy with earlier ones."""
        self._counts, self._waited_before, self._requests = counts, waited, requests
        self.waited = 0.0

    async def over(self, results: AsyncGenerator[Result, None]) -> AsyncGenerator[Result, None]:
        """Passes the results on. A generator is timed for each of its steps, and not while its readers are behind."""
        took, started = 0.0, time.monotonic()
        _CURRENT.set(self)
        try:
            async for result in results:
                took, started = took + time.monotonic() - started, 0
                yield result
                started = time.monotonic()
        finally:
            took += started and time.monotonic() - started
            self._counts.queued.add(self._waited_before + self.waited, self._requests)
            self._counts.ran.add(max(0, took - self.waited), self._requests)
            await results.aclose()


_CURRENT: ContextVar[NodeTimer | None] = ContextVar("node", default=None)


def note_wait(seconds: float) -> None:
    """This has no effect outside a graph."""
    if timer := _CURRENT.get():
        timer.waited += seconds
