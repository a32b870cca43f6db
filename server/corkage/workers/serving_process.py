"""One process that takes requests."""

import asyncio

from corkage import __version__
from corkage.api.listeners import Listener, Sockets, listeners
from corkage.api.transport.admission import Admission
from corkage.api.transport.auth import ApiKey
from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.core.service import Service
from corkage.repository.load_spec import LoadSpec
from corkage.repository.records import Records, ServableInfo
from corkage.repository.registry import ModelRegistry
from corkage.runtime.resources import Resources
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.metrics import process_figures
from corkage.telemetry.traces import tracer_from_environment
from corkage.tensors.shared_memory import SharedMemoryRegistry


class ServingProcess:
    """Owns a process's registry, resources and listeners. It is the `Host` of a server that has no workers."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._registry = settings, ModelRegistry(settings)
        self.regions = SharedMemoryRegistry(allowed=settings.allow_shared_memory)
        self._resources = Resources(settings.max_bytes_in_flight // settings.workers, settings.access_log)
        self.service = Service(settings, self._registry, self.regions)
        self._listeners: list[Listener] = []

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        return await self._registry.load(load_id, spec)

    def publish(self, changes: Records) -> None:
        self._registry.publish(changes)

    async def unload(self, load_id: int) -> None:
        await self._registry.unload(load_id)

    async def listen(self, admin: Admin) -> list[str]:
        key, sockets = ApiKey.of(self._settings), Sockets.of(self._settings)
        urls = sockets.urls(secure=bool(self._settings.tls_cert))
        await self.listen_on(sockets, admin, key)
        return urls

    async def listen_on(self, sockets: Sockets, admin: Admin, key: ApiKey | None) -> None:
        self.service.admin, self._resources.tracer = admin, tracer_from_environment(__version__)
        for listener in listeners(self.service, sockets, Admission(self._settings, self._resources, key)):
            await listener.start()
            self._listeners.append(listener)

    async def become_ready(self) -> None:
        self.service.started.set()

    async def flush(self) -> None:
        """There is no other process to tell."""

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        snapshot = MetricsSnapshot()
        for key, counters in self._registry.counters.items():
            if not name or key[0] == name:
                snapshot.models[key] = counters.copy()
        if name is None:
            snapshot.refusals.update(self._resources.refusals)
            snapshot.process = process_figures() | {"corkage_bytes_in_flight": self._resources.budget.held}
        return snapshot

    async def drain(self) -> None:
        self.service.stopping.set()
        self.service.started.set()
        for listener in self._listeners:
            listener.drain()

    async def stop(self) -> None:
        self.service.closing.set()
        await asyncio.gather(*(listener.stop() for listener in self._listeners))
        await self._registry.close()
        if tracer := self._resources.tracer:
            await asyncio.to_thread(tracer.close)
