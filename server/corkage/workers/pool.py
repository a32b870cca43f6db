"""The supervisor's workers. It builds through them, keeps them in step with its catalog, and replaces the dead."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from corkage.api.transport.auth import ApiKey
from corkage.api.transport.sockets import GRACE_SECONDS
from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError, CorkageError, LoadError
from corkage.repository.load_spec import GraphLoadSpec, LoadSpec
from corkage.repository.manager import Repository
from corkage.runtime.process import exit_at_once
from corkage.runtime.threads import run_blocking
from corkage.servables.interface import Servable
from corkage.telemetry.counters import MetricsSnapshot
from corkage.tensors.shared_memory import Registration, SharedMemoryRegistry
from corkage.workers.handle import WorkerHandle
from corkage.workers.messages import ServableInfo
from corkage.workers.replicas import Replicas
from corkage.workers.rpc import ChannelClosed

log = logging.getLogger(__name__)

# A worker that lived for less is replaced only after a pause, which doubles up to the same length.
_SETTLED_SECONDS = 30
_SPARE_SECONDS = 4


class WorkerPool:
    def __init__(self, settings: ServerSettings, entries: Sequence[ModelEntry] | None, key: ApiKey | None) -> None:
        self.repository = Repository(settings, entries, self)
        self._settings, self._key = settings, key
        self._regions = SharedMemoryRegistry(allowed=settings.allow_shared_memory)
        self._replicas: dict[int, Replicas] = {}
        self._numbers = count()
        # All that live, and those among them that take requests.
        self._workers: set[WorkerHandle] = set()
        self._serving: set[WorkerHandle] = set()
        self._joined = asyncio.Event()
        self._exited_worker_metrics = MetricsSnapshot()
        self._tasks: list[asyncio.Task[None]] = []
        self._is_ready = False

    # As a front.

    async def start(self) -> None:
        workers = [self._spawn() for _ in range(self._settings.workers)]
        try:
            await asyncio.gather(*map(self._initialize, workers))
        except ChannelClosed:
            raise ConfigError("a worker ended as it started") from None
        self._tasks = [
            asyncio.create_task(work) for work in (self._follow_changes(), *map(self._restart_on_exit, workers))
        ]

    async def become_ready(self) -> None:
        await self._sync()
        self._is_ready = True
        await self._tell_all("become_ready", _SETTLED_SECONDS)

    async def drain(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._tell_all("drain", _SPARE_SECONDS)

    async def stop(self) -> None:
        await self._tell_all("stop", GRACE_SECONDS + _SPARE_SECONDS)
        self._serving.clear()
        for worker in self._workers:
            worker.process.kill()
        await asyncio.gather(*(worker.ended() for worker in self._workers))
        # Also those that were still loading.
        await asyncio.gather(*(replicas.close() for replicas in self._replicas.values()))

    # As the repository's builder.

    async def build(self, load_spec: LoadSpec) -> Servable:
        replicas = Replicas(number := next(self._numbers), load_spec, self._free)
        self._replicas[number] = replicas
        try:
            await run_blocking(replicas.copy_files)
            replicas.take_on(await self._build_everywhere(replicas))
        except BaseException as error:
            await asyncio.shield(replicas.close())
            if isinstance(error, ChannelClosed):
                raise LoadError("a worker ended while it was loading") from None
            raise
        return replicas

    async def _build_everywhere(self, replicas: Replicas) -> ServableInfo:
        while True:
            if isinstance(replicas.load_spec, GraphLoadSpec):
                await self._sync()
            if self._serving:
                break
            self._joined.clear()
            await self._joined.wait()
        first, *others = self._serving
        if self._settings.cache_dir:
            # OpenVINO does not keep two processes from writing one cache file. The others then only read it.
            await first.build(replicas)
        traits = await asyncio.gather(*(worker.build(replicas) for worker in (first, *others)))
        return traits[0]

    async def _free(self, number: int) -> None:
        await self._sync()
        await asyncio.gather(*(worker.free(number) for worker in self._workers))
        self._replicas.pop(number, None)

    # What a worker may ask for. Each change has reached every worker when the call returns.

    async def reload(self) -> bool:
        try:
            return await self.repository.reload()
        finally:
            await self._sync()

    async def set_loaded(self, name: str, loaded: bool) -> None:
        try:
            await self.repository.set_loaded(name, loaded=loaded)
        finally:
            await self._sync()

    async def loadable_names(self) -> list[str]:
        return await self.repository.loadable_names()

    async def register(self, registration: Registration) -> None:
        await self._regions.register(registration)
        await self._sync()

    async def unregister(self, name: str) -> None:
        await self._regions.unregister(name)
        await self._sync()

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        total = await self.repository.snapshot(name)
        total.merge(self._exited_worker_metrics, name)
        for snapshot in await asyncio.gather(*(worker.snapshot(name) for worker in self._serving)):
            total.merge(snapshot, name)
        return total

    # Keeping them in step.

    async def _follow_changes(self) -> None:
        while True:
            await self.repository.registry.changed.wait()
            self.repository.registry.changed.clear()
            await self._sync()

    async def _sync(self) -> None:
        async def sync(worker: WorkerHandle) -> None:
            # Shielded, since a worker that was told half would stay so.
            with suppress(ChannelClosed):
                for failure in await asyncio.shield(
                    worker.sync(self.repository.registry, self._replicas, self._regions)
                ):
                    log.error("Ending worker %d, which cannot serve %s", worker.process.pid, failure)
                    worker.process.kill()

        await asyncio.gather(*map(sync, self._serving))
        changed = [each for each in self._replicas.values() if str(each.error) != str(each.reported_error)]
        for graph in (each.load_spec.graph for each in changed if isinstance(each.load_spec, GraphLoadSpec)):
            for model in graph.models:
                self.repository.swapped(model)
        # Also if nothing is left to change here: another call may have just done it, and not yet told the workers.
        if any(isinstance(each.load_spec, GraphLoadSpec) for each in self._replicas.values()):
            await asyncio.gather(*map(sync, self._serving))

    async def _tell_all(self, method: str, seconds: float) -> None:
        await asyncio.gather(
            *(worker.call_or_kill(method, seconds=seconds) for worker in self._serving), return_exceptions=True
        )

    def _spawn(self) -> WorkerHandle:
        self._workers.add(worker := WorkerHandle(self))
        return worker

    async def _initialize(self, worker: WorkerHandle) -> None:
        """It takes requests only once it serves all that the others do."""
        await worker.call("configure", self._settings, self._key)
        failures = await worker.sync(self.repository.registry, self._replicas, self._regions)
        if failures:
            raise LoadError("; ".join(failures))
        self._serving.add(worker)
        self._joined.set()
        if self._is_ready:
            await worker.call("become_ready")
        await worker.call("listen")

    async def _restart_on_exit(self, worker: WorkerHandle) -> None:
        pause = 0.0
        while True:
            since, ending = time.monotonic(), await worker.ended()
            self._serving.discard(worker)
            self._workers.discard(worker)
            self._exited_worker_metrics.merge(worker.last_snapshot.without_gauges())
            log.error("Worker %d ended with %s; starting another", worker.process.pid, ending)
            pause = 0 if time.monotonic() - since > _SETTLED_SECONDS else min(2 * pause or 0.1, _SETTLED_SECONDS)
            await asyncio.sleep(pause)
            worker = await self._start_another()

    async def _start_another(self) -> WorkerHandle:
        while True:
            try:
                worker = self._spawn()
                break
            except OSError as error:
                log.error("A worker cannot be started: %s", error)
                await asyncio.sleep(_SETTLED_SECONDS)
        try:
            await self._initialize(worker)
            log.info("Worker %d is serving", worker.process.pid)
        except CorkageError as error:
            log.error("Worker %d cannot take over: %s", worker.process.pid, error)
            worker.process.kill()
            if isinstance(error, LoadError) and not self._serving:
                log.error("No worker is left; exiting, so that the server can be started afresh")
                exit_at_once(1)
        return worker
