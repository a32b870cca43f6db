"""Several workers behind the same ports."""

import asyncio
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from corkage.api.listeners import Sockets
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.sockets import GRACE_SECONDS, reserve
from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.engines.files import own_files, private_copy
from corkage.errors import ConfigError, CorkageError, LoadError
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.servables.loading import ModelLoadSpec
from corkage.serving.load_spec import LoadSpec, Usage
from corkage.serving.records import ModelRecord, Records
from corkage.serving.sampler import PickedAnswer
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.metrics import process_figures
from corkage.tensors.shared_memory import SharedMemoryRegistry
from corkage.workers.handle import WorkerHandle
from corkage.workers.rpc import ChannelClosed
from corkage.workers.worker import Worker

log = logging.getLogger(__name__)

_READY_SECONDS, _SPARE_SECONDS = 30, 4


class WorkerPool:
    """Offers what one `ServingProcess` does, by repeating each change to every worker. It replaces those that end."""

    def __init__(self, settings: ServerSettings, on_failure: Callable[[CorkageError], None]) -> None:
        self._settings, self._on_failure = settings, on_failure
        self.regions = SharedMemoryRegistry(allowed=settings.allow_shared_memory)
        self._records: dict[str, ModelRecord] = {}
        self._specs: dict[int, LoadSpec] = {}
        self._file_copies: dict[int, ExitStack] = {}
        self._workers: set[WorkerHandle] = set()
        # These are the workers that have caught up, and so take requests.
        self._serving: set[WorkerHandle] = set()
        self._joined, self._changed = asyncio.Event(), asyncio.Event()
        self._exited_worker_metrics = MetricsSnapshot()
        self._reservations: list[socket.socket] = []
        self._places = [Supervised("a worker", self._start_worker) for _ in range(settings.workers)]
        self._following: asyncio.Task[None] | None = None
        self._is_ready = False

    async def listen(self, admin: Admin) -> list[str]:
        self._admin, self._key, sockets = admin, ApiKey.of(self._settings), Sockets.of(self._settings)
        self._settings, urls = sockets.fixed_in(self._settings), sockets.urls(secure=bool(self._settings.tls_cert))
        # Each worker opens the ports for itself, and until then no other server may take them.
        self._reservations = [reserve(listener) for side in sockets for listener in side]
        try:
            await asyncio.gather(*(each.keep_running() for each in self._places))
        except ChannelClosed:
            raise ConfigError("a worker ended as it started") from None
        self._following = asyncio.create_task(self._follow_changes())
        return urls

    async def become_ready(self) -> None:
        await self.flush()
        self._is_ready = True
        await self._call_all(lambda worker: worker.become_ready(), _READY_SECONDS)

    async def drain(self) -> None:
        if self._following:
            self._following.cancel()
        for each in self._places:
            each.stop_replacing()
        await self._call_all(lambda worker: worker.drain(), _SPARE_SECONDS)

    async def stop(self) -> None:
        for each in self._places:
            each.stop_replacing()
        await self._call_all(lambda worker: worker.stop(), GRACE_SECONDS + _SPARE_SECONDS)
        self._serving.clear()
        for worker in self._workers:
            worker.process.kill()
        await asyncio.gather(*(worker.ended for worker in self._workers))
        for copies in self._file_copies.values():
            copies.close()
        for reservation in self._reservations:
            reservation.close()

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        if isinstance(model := spec, ModelLoadSpec):
            self._file_copies[load_id] = copies = ExitStack()
            spec = await run_blocking(lambda: _with_private_files(model, copies))
        self._specs[load_id] = spec
        while not self._serving:
            self._joined.clear()
            await self._joined.wait()
        first, *others = self._serving
        try:
            if self._settings.cache_dir:
                # OpenVINO lets two processes write one cache file at once, so one goes first and the others read it.
                await first.load(load_id, spec)
            return (await asyncio.gather(*(worker.load(load_id, spec) for worker in (first, *others))))[0]
        except ChannelClosed:
            raise LoadError("a worker ended while it was loading") from None

    def publish(self, changes: Records) -> None:
        self._records |= changes
        self._changed.set()

    async def unload(self, load_id: int) -> None:
        await self.flush()
        await asyncio.gather(*(worker.unload(load_id) for worker in self._workers))
        self._specs.pop(load_id, None)
        if copies := self._file_copies.pop(load_id, None):
            await run_blocking(copies.close)

    async def usage(self) -> dict[str, Usage]:
        total: dict[str, Usage] = {}
        for usage in await asyncio.gather(*(worker.usage() for worker in self._serving)):
            total |= {name: each.merged(total.get(name)) for name, each in usage.items()}
        return total

    async def picked_answers(self) -> list[PickedAnswer]:
        return [each for own in await asyncio.gather(*(w.picked_answers() for w in self._serving)) for each in own]

    async def flush(self) -> None:
        async def sync(worker: WorkerHandle) -> None:
            try:
                with suppress(ChannelClosed):
                    await worker.sync(self._records, self._specs, self.regions)
            except LoadError as error:
                worker.kill(f"cannot serve what the others do: {error}")

        # It is shielded, since a worker whose update was cancelled halfway would stay behind.
        await asyncio.shield(asyncio.gather(*map(sync, self._serving)))

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        total = MetricsSnapshot(process=process_figures() if name is None else {})
        total.merge(self._exited_worker_metrics, name)
        for snapshot in await asyncio.gather(*(worker.snapshot(name) for worker in self._serving)):
            total.merge(snapshot, name)
        return total

    async def _follow_changes(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self.flush()

    async def _call_all(self, call: Callable[[Worker], Awaitable[None]], seconds: float) -> None:
        calls = [worker.call_or_kill(call(worker.remote), seconds) for worker in self._serving]
        await asyncio.gather(*calls, return_exceptions=True)

    async def _start_worker(self) -> WorkerHandle:
        """A worker takes requests only once it serves all that the others do."""
        self._workers.add(worker := WorkerHandle(self._admin, self._settings))
        worker.ended.add_done_callback(lambda _: self._forget(worker))
        try:
            await worker.sync(self._records, self._specs, self.regions)
            self._serving.add(worker)
            self._joined.set()
            if self._is_ready:
                await worker.remote.become_ready()
            await worker.remote.share_ports(self._key)
        except CorkageError as error:
            worker.process.kill()
            if isinstance(error, LoadError) and not self._serving:
                self._on_failure(LoadError("No worker is left; exiting, so that the server can be started afresh"))
            raise
        if self._following:
            log.info("Worker %d is serving", worker.process.pid)
        return worker

    def _forget(self, worker: WorkerHandle) -> None:
        self._serving.discard(worker)
        self._workers.discard(worker)
        self._exited_worker_metrics.merge(worker.last_snapshot.without_gauges())


def _with_private_files(spec: ModelLoadSpec, copies: ExitStack) -> ModelLoadSpec:
    """Blocks. Every worker, even one that starts next week, then loads the same bytes and may map them."""

    def copied(file: Path) -> Path:
        copy = copies.enter_context(private_copy(file, own_files(file, spec.external_files)))
        # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
        copies.callback(os.close, folder := os.open(copy.parent, os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_SH)
        return copy

    return spec.moved(copied)._replace(is_private=True)
