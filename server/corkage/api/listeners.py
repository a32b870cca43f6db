"""Every port of one serving process."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from corkage.api.inbox import Inbox
from corkage.api.routes import grpc_methods, probe_router, rest_router
from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc.h2_server import H2Server
from corkage.api.transport.http.uvicorn_server import HttpServer
from corkage.api.transport.sockets import address_of, bind
from corkage.config.server_settings import ServerSettings
from corkage.core.service import Service

_PORT_KEYS = ("rest_port", "port", "probe_port")


class Sockets(NamedTuple):
    """The bound sockets of each port, one for each address."""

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
        # If one port is in use, the stack closes the others again.
        with ExitStack() as stack:
            sides = [[] if port is None else bind(hosts, port, flag, stack, shared) for hosts, port, flag in ports]
            stack.pop_all()
        return cls(*sides)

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


def listeners(service: Service, sockets: Sockets, admission: Admission) -> Iterator[Listener]:
    inbox = Inbox(service)
    if sockets.rest:
        yield HttpServer(rest_router(service, admission, inbox), sockets.rest, admission)
    if sockets.grpc and service.settings.grpc_transport == "h2":
        yield H2Server(grpc_methods(service, inbox), sockets.grpc, admission)
    elif sockets.grpc:
        from corkage.api.transport.grpc.grpcio_server import GrpcioServer

        yield GrpcioServer(grpc_methods(service, inbox), sockets.grpc, admission)
    if sockets.probes:
        yield HttpServer(probe_router(service, admission), sockets.probes, admission, plain=True)
