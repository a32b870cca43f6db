"""Costly work on one model's requests, such as tokenising or decoding audio, on threads that are the model's own."""

import asyncio
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# Such work is a generator that yields wherever it can be interrupted, and returns its result.
Interruptible = Generator[None, None, Result]

_TURN_SECONDS = 0.02
_THREADS = 2


class Turns:
    """Jobs take short turns, so a small one never waits for a large one to end, and one without a caller stops."""

    def __init__(self) -> None:
        # The threads start when they are first needed, and end with this object.
        self._threads = ThreadPoolExecutor(_THREADS, "turns")

    async def run(self, work: Interruptible[Result]) -> Result:
        loop = asyncio.get_running_loop()
        while not (results := await loop.run_in_executor(self._threads, _take_turn, work)):
            pass
        return results[0]


def at_once(work: Interruptible[Result]) -> Result:
    """For work that is too small to be worth a thread."""
    while not (results := _take_turn(work)):
        pass
    return results[0]


def _take_turn(work: Interruptible[Result]) -> list[Result]:
    """The list is empty until the work is done."""
    end = time.monotonic() + _TURN_SECONDS
    try:
        while time.monotonic() < end:
            next(work)
    except StopIteration as done:
        return [done.value]
    return []
