"""Gives a shadow version its copies of requests.

They run in a process of their own, which gets only the processor time that nothing else wants. A shadow that is slow
or that crashes its engine therefore cannot touch a reply.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, InferenceFailed, LoadError, NotLoaded, public_error
from corkage.runtime.back_off import BackOff
from corkage.runtime.children.child import ChildEnded, ChildFailed
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import ModelCall
from corkage.servables.loading import ModelLoadSpec
from corkage.serving.load_spec import LoadSpec
from corkage.serving.observers import Answered
from corkage.serving.records import LoadedVersion
from corkage.storage.file_copy import FileCopy
from corkage.storage.loaded_files import LoadedFiles
from corkage.telemetry.shadow_tally import ShadowTally

if TYPE_CHECKING:
    from corkage.serving.shadow_host import ShadowHost

log = logging.getLogger(__name__)

# Copies have limits of their own, since charging them to the byte budget could get a real request refused.
_MOST_WAITING, _MOST_BYTES = 256, 2**26
_RUN_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 30
# Even at the lowest priority a shadow competes for caches and memory. So while the server uses more than this share of
# its event loop or its cores, it hands over only one copy in each interval.
_BUSY_SHARE, _INTERVAL_SECONDS = 0.5, 0.02
# A copy waits this long, so that the reply to its request is sent first.
_REPLY_SECONDS = 0.005


class ShadowPart(NamedTuple):
    """The shadow itself, or a model that it calls."""

    call: ModelCall
    load_id: int
    spec: LoadSpec
    loaded_from: LoadedFiles | None


class Shadow:
    """An observer that runs one copy at a time, and drops those that would have to wait behind too many."""

    def __init__(
        self, loaded: LoadedVersion, tally: ShadowTally, parts: Callable[[], list[ShadowPart]], server: ServerSettings
    ) -> None:
        self.load_id, self.tally = loaded.id, tally
        self._label = f"The shadow of {loaded.settings.name!r}, version {loaded.version},"
        self._parts, self._server, self._cores = parts, server, server.cores_per_worker
        self._waiting: deque[Answered] = deque()
        self._bytes, self._has_copies = 0, asyncio.Event()
        self._process = Supervised(self._label, self._start)
        # No caller waits for a shadow, so one that answers no copy is started less and less often.
        self._back_off = BackOff(_LONGEST_PAUSE_SECONDS)
        self._wanted: list[ShadowPart] = []
        # Each process gets the very files that the server has loaded. These are by the id of their load.
        self._copies: dict[int, FileCopy] = {}
        # A thread may still be copying when the shadow is closed, or may not have begun yet.
        self._copying, self._is_closed = threading.Lock(), False
        self._measured_from = self._clocks()
        self._task = asyncio.create_task(self._work())

    def observe(self, copy: Answered) -> None:
        if len(self._waiting) >= _MOST_WAITING or self._bytes + copy.size > _MOST_BYTES:
            self.tally.outcomes["dropped"] += 1
            return
        self._bytes += copy.size
        self._waiting.append(copy)
        self._has_copies.set()

    async def close(self) -> None:
        self._is_closed = True
        self._task.cancel()
        self.tally.outcomes["dropped"] += len(self._waiting)
        self._waiting.clear()
        await self._process.stop()
        await run_blocking(lambda: self._with_copied_files([]))

    async def _work(self) -> None:
        # The process starts ahead of the first copy.
        copy: Answered | None = None
        while True:
            try:
                child = await self._current_process()
                if copy:
                    self.tally.merge(await self._run(child, copy))
                    self._back_off.note_success()
            except ChildFailed as failure:
                self._note_failure(InferenceFailed(_told(failure)), had_copy=bool(copy))
            except Exception as error:
                self._note_failure(public_error(error), had_copy=bool(copy))
            if copy:
                self._bytes, copy = self._bytes - copy.size, None
            while not self._waiting:
                self._has_copies.clear()
                await self._has_copies.wait()
                await asyncio.sleep(_REPLY_SECONDS)
            await self._let_requests_go_first()
            copy = self._waiting.popleft()

    async def _let_requests_go_first(self) -> None:
        seconds, *worked = (now - then for now, then in zip(self._clocks(), self._measured_from, strict=True))
        is_busy = False
        if seconds >= _INTERVAL_SECONDS:
            self._measured_from, is_busy = self._clocks(), max(worked) > _BUSY_SHARE * seconds
        await asyncio.sleep(_INTERVAL_SECONDS if is_busy else 0)

    def _clocks(self) -> tuple[float, float, float]:
        """The time, how long the event loop has worked, and how long each core has."""
        return time.monotonic(), time.thread_time(), time.process_time() / self._cores

    async def _current_process(self) -> "HostProcess[ShadowHost]":
        """A new process takes over if the last has ended, or if a model that the shadow calls has been replaced."""
        parts, self._wanted = self._wanted, self._parts()
        if [part.load_id for part in parts] != [part.load_id for part in self._wanted]:
            await self._process.stop()
        return await self._process.running()

    async def _start(self) -> "HostProcess[ShadowHost]":
        await asyncio.sleep(self._back_off.seconds_left)
        self._back_off.note_failure()
        parts = await run_blocking(lambda: self._with_copied_files(self._wanted))
        child: HostProcess[ShadowHost] = HostProcess("corkage.serving.shadow_host")
        child.use_only_spare_time()
        with child.killed_on_failure():
            await child.host().load(parts, self._server)
        return child

    def _with_copied_files(self, parts: list[ShadowPart]) -> list[ShadowPart]:
        """Blocks, and drops the copies that these do not need."""
        with self._copying:
            parts = [] if self._is_closed else parts
            for load_id in self._copies.keys() - {part.load_id for part in parts}:
                self._copies.pop(load_id).close()
            return [part._replace(spec=self._from_copy(part)) for part in parts]

    def _from_copy(self, part: ShadowPart) -> LoadSpec:
        if not part.loaded_from or not isinstance(spec := part.spec, ModelLoadSpec):
            return part.spec
        if part.load_id not in self._copies:
            try:
                self._copies[part.load_id] = part.loaded_from.copy(self._server.cache_folder)
            except LoadError as error:
                raise LoadError(f"the files of {spec.settings.name!r} {error}") from None
        return spec.moved(self._copies[part.load_id].place_of)

    async def _run(self, child: "HostProcess[ShadowHost]", copy: Answered) -> ShadowTally:
        question, inputs, served, seconds = copy
        host = child.host(_RUN_SECONDS, question.size)
        return await host.compare(question, len(inputs), seconds, tensors=[*inputs, *served])

    def _note_failure(self, error: CorkageError, *, had_copy: bool) -> None:
        if not self.tally.last_failure:
            log.warning("%s has failed, and its runtime will show later failures: %s", self._label, error)
        self.tally.last_failure = str(error)
        # It is not the shadow's fault if a model that it calls is asleep.
        self.tally.outcomes["dropped" if isinstance(error, NotLoaded) else "failed"] += had_copy


def _told(failure: ChildFailed) -> str:
    return f"its process {failure}" if isinstance(failure, ChildEnded) else failure.reason
