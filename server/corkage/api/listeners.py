"""Every port of one serving process."""

import socket
from collections.abc import Iterator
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
from corkage.telemetry.calls import are_observed

_PORT_KEYS = ("rest_port", "port", "probe_port")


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

    def fixed_in(self, settings: ServerSettings) -> ServerSettings:
        """The settings with the ports that these sockets really have."""
        ports = {key: side[0].getsockname()[1] for key, side in zip(_PORT_KEYS, self, strict=True) if side}
        return settings.model_copy(update=ports)

    def urls(self, *, secure: bool) -> list[str]:
        schemes = (("http", self.rest), ("grpc", self.grpc))
        return [f"{scheme}{'s' * secure}://{address_of(each)}" for scheme, sockets in schemes for each in sockets]


class Listener(Protocol):
    """One transport on its sockets."""

    async def start(self) -> None: ...

    def drain(self) -> None: ...

    async def stop(self) -> None: ...


def listeners(service: Service, sockets: Sockets, key: ApiKey | None) -> Iterator[Listener]:
    settings = service.settings
    IN_FLIGHT.limit = settings.max_bytes_in_flight // settings.workers
    if sockets.rest:
        # CORS and observation wrap the application, and only it sends in the slices that TLS needs.
        needs_asgi = settings.tls_cert or settings.allowed_origins or are_observed(access_log=settings.access_log)
        connection = Connection if needs_asgi else partial(ShortcutConnection, Shortcut(InferRoute(service), key))
        yield RestServer(rest_app(service, key), sockets.rest, settings, connection=connection)
    if sockets.grpc:
        transport = H2Server if settings.grpc_transport == "h2" else GrpcioServer
        yield transport(all_routes(service, key), sockets.grpc, settings)
    if sockets.probes:
        yield RestServer(probe_app(service), sockets.probes, settings, plain=True)
