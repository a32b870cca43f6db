"""Adds up how long a request has run in engines and handlers, which leaves out its time in their queues."""

from contextvars import ContextVar
from typing import Self


class RunTimer:
    """Counts the runs within its `with` blocks. So does a timer around it, such as a graph's."""

    seconds = 0.0

    def __enter__(self) -> Self:
        self.outer = _CURRENT.get()
        _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.set(self.outer)


_CURRENT: ContextVar[RunTimer | None] = ContextVar("run", default=None)


def note_run(seconds: float) -> None:
    timer = _CURRENT.get()
    while timer:
        timer.seconds += seconds
        timer = timer.outer
