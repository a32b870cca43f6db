"""The one policy for replacing a child process.

A process is started at most once a second. While its starts fail, it is tried less and less often,
unless a caller needs it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from corkage.errors import CorkageError, LoadError
from corkage.runtime.back_off import BackOff

log = logging.getLogger(__name__)

_SHORTEST_LIFE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60


class Killable(Protocol):
    # The result completes the sentence "the process ...".
    ended: asyncio.Task[str]

    @property
    def is_alive(self) -> bool: ...

    def kill(self, because: str) -> None: ...


Process = TypeVar("Process", bound=Killable)


class Supervised(Generic[Process]):
    """One process at a time. It is started when it is asked for, or after `keep_running`, whenever it has ended."""

    def __init__(self, label: str, start: Callable[[], Awaitable[Process]]) -> None:
        """`start` gives a process that is ready for work. If it raises, it leaves none behind."""
        self._label, self._start, self.starts = label, start, 0
        self._process: Process | None = None
        self._starting: asyncio.Task[Process] | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._not_before = 0.0
        self._retired: Process | None = None

    @property
    def alive(self) -> Process | None:
        return self._process if self._process and self._process.is_alive else None

    async def running(self) -> Process:
        """Callers share one start, and its error."""
        if process := self.alive:
            return process
        if not self._starting or self._starting.done():
            self._starting = asyncio.create_task(self._start_in_time())
            self._starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        # Unlike awaiting the task, this lets a caller leave without cancelling it.
        await asyncio.wait([starting := self._starting])
        if starting.cancelled():
            raise LoadError("it has been stopped")
        return starting.result()

    async def keep_running(self) -> Process:
        """Raises the error of the first start. Later ones are logged, and tried again."""
        process = await self.running()
        self._keeping = asyncio.create_task(self._replace_forever(process))
        return process

    def stop_replacing(self) -> None:
        for task in filter(None, [self._keeping, self._starting]):
            task.cancel()

    async def stop(self) -> None:
        """A later call of `running` starts another at once."""
        self.stop_replacing()
        starting, self._starting, self._not_before = self._starting, None, 0
        self.retire("is no longer needed")
        for task in filter(None, [starting, self._process.ended if self._process else None]):
            await asyncio.wait([task])

    def retire(self, because: str) -> None:
        """Ends the process for a reason that is no fault."""
        if process := self.alive:
            self._retired = process
            process.kill(because)

    async def _start_in_time(self) -> Process:
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(self._not_before - clock())
        self._not_before, self.starts = clock() + _SHORTEST_LIFE_SECONDS, self.starts + 1
        self._process = await self._start()
        return self._process

    async def _replace_forever(self, process: Process) -> None:
        while True:
            ending = await asyncio.shield(process.ended)
            if process is self._retired:
                log.info("The process of %s %s", self._label, ending)
            else:
                log.error("The process of %s %s; starting another", self._label, ending)
            process = await self._replacement()

    async def _replacement(self) -> Process:
        back_off = BackOff(_LONGEST_PAUSE_SECONDS)
        while True:
            try:
                return await self.running()
            except (CorkageError, OSError) as error:
                back_off.note_failure()
                reason, pause = getattr(error, "details", "") or error, back_off.seconds_left
                log.error("%s cannot start again, so starting another in %.0f s: %s", self._label, pause, reason)
                await asyncio.sleep(pause)
