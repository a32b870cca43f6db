"""Every port of one serving process."""

import asyncio
import socket
from functools import partial
from typing import NamedTuple, Protocol

from corkage.api.http_app import probe_app, rest_app
from corkage.api.kserve.rest import InferRoute
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.grpc.calls import all_routes
from corkage.api.transport.grpc.grpcio_server import GrpcioServer
from corkage.api.transport.grpc.h2_server import H2Server
from corkage.api.transport.http.protocol import Connection
from corkage.api.transport.http.server import RestServer
from corkage.api.transport.http.shortcut import Shortcut, ShortcutConnection
from corkage.api.transport.sockets import address_of, bind
from corkage.config.server_settings import ServerSettings
from corkage.core.service import Service
from corkage.runtime.byte_budget import IN_FLIGHT
from corkage.telemetry import traces
from corkage.telemetry.calls import are_observed


class Sockets(NamedTuple):
    rest: list[socket.socket]
    grpc: list[socket.socket]
    probes: list[socket.socket]

    @classmethod
    def of(cls, settings: ServerSettings, *, shared: bool = False) -> "Sockets":
        ports = [
            (settings.rest_bind_address, settings.rest_port, "--rest_port"),
            (settings.grpc_bind_address, settings.port, "--port"),
            (settings.rest_bind_address, settings.probe_port, "--probe_port"),
        ]
        return cls(*(bind(hosts, port, flag, shared=shared) if port else [] for hosts, port, flag in ports))

    def urls(self, *, secure: bool) -> list[str]:
        schemes = (("http", self.rest), ("grpc", self.grpc))
        return [f"{scheme}{'s' * secure}://{address_of(each)}" for scheme, sockets in schemes for each in sockets]


class _Server(Protocol):
    async def start(self) -> None: ...

    def drain(self) -> None: ...

    async def stop(self) -> None: ...


class Listeners:
    def __init__(self, service: Service, sockets: Sockets, key: ApiKey | None) -> None:
        self._service, settings = service, service.settings
        IN_FLIGHT.limit = settings.max_bytes_in_flight // settings.workers
        self._servers: list[_Server] = []
        if sockets.rest:
            # CORS and observation wrap the application, and only it sends in the slices that TLS needs.
            needs_asgi = settings.tls_cert or settings.allowed_origins or are_observed(access_log=settings.access_log)
            connection = Connection if needs_asgi else partial(ShortcutConnection, Shortcut(InferRoute(service), key))
            self._servers.append(RestServer(rest_app(service, key), sockets.rest, settings, connection=connection))
        if sockets.grpc:
            transport = H2Server if settings.grpc_transport == "h2" else GrpcioServer
            self._servers.append(transport(all_routes(service, key), sockets.grpc, settings))
        if sockets.probes:
            self._servers.append(RestServer(probe_app(service), sockets.probes, settings, plain=True))

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def become_ready(self) -> None:
        self._service.started.set()

    async def drain(self) -> None:
        self._service.stopping.set()
        self._service.started.set()
        for server in self._servers:
            server.drain()

    async def stop(self) -> None:
        self._service.closing.set()
        await asyncio.gather(*(server.stop() for server in self._servers))
        if traces.tracer:
            await asyncio.to_thread(traces.tracer.close)
