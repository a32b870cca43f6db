"""One process that takes requests."""

import asyncio

from corkage import __version__
from corkage.api.handler_calls import HandlerCalls
from corkage.api.listeners import Listener, Sockets, listeners
from corkage.api.transport.admission import Admission
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.grpc import bottleneck
from corkage.api.transport.web_pages import OwnNames
from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.core.service import Service
from corkage.serving.registry import ModelRegistry
from corkage.telemetry.calls import CallObserver
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.metrics import process_figures
from corkage.telemetry.traces import tracer_from_environment
from corkage.tensors.shared_memory import SharedMemoryRegistry


class ServingProcess(ModelRegistry):
    """A registry, with the listeners that bring it requests. A server with no workers has just one."""

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self.regions = SharedMemoryRegistry(allowed=settings.allow_shared_memory)
        self._admission = Admission(settings)
        self.service = Service(settings, self, self.regions)
        self.answer_handler = HandlerCalls(self.service).answer
        self._listeners: list[Listener] = []
        self._watching: asyncio.Task[None] | None = None

    def answer_to(self, admin: Admin) -> None:
        self.service.admin, self.wake = admin, admin.wake

    async def listen(self, admin: Admin) -> list[str]:
        key, sockets = ApiKey.of(self._settings), Sockets.of(self._settings)
        urls = sockets.urls(secure=bool(self._settings.tls_cert))
        await self.listen_on(sockets, admin, key)
        return urls

    async def listen_on(self, sockets: Sockets, admin: Admin, key: ApiKey | None) -> None:
        self.answer_to(admin)
        if (tracer := tracer_from_environment(__version__)) or self._settings.access_log:
            self._admission.observer = CallObserver(tracer, access_log=self._settings.access_log)
        self.service.disclosure = self._admission.disclosure
        self._admission.own_names = OwnNames.of(self._settings, [*sockets.rest, *sockets.probes])
        if key and not key.guards_all:
            self._admission.openai_key, self.service.tasks_are_guarded = key, True
        else:
            self._admission.key = key
        for listener in listeners(self.service, sockets, self._admission):
            await listener.start()
            self._listeners.append(listener)
        if sockets.grpc and self._settings.grpc_transport == "grpcio":
            self._watching = asyncio.create_task(bottleneck.report_once(self.counters))

    async def become_ready(self) -> None:
        self.service.started.set()

    async def flush(self) -> None:
        """There is no other process to tell."""

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        snapshot = MetricsSnapshot()
        for key, counters in self.counters.items():
            if not name or key[0] == name:
                snapshot.models[key] = counters.copy()
        if name is None:
            snapshot.refusals.update(self._admission.refusals)
            snapshot.process = process_figures() | {"corkage_bytes_in_flight": self._admission.budget.held}
        return snapshot

    async def drain(self) -> None:
        self.service.stopping.set()
        self.service.started.set()
        for listener in self._listeners:
            listener.drain()

    async def stop(self) -> None:
        self.service.closing.set()
        if self._watching:
            self._watching.cancel()
        await asyncio.gather(*(listener.stop() for listener in self._listeners))
        await self.close()
        if observer := self._admission.observer:
            await asyncio.to_thread(observer.close)
