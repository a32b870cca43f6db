"""Runs the gRPC methods on grpcio."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import product
from typing import Any

import grpc

from corkage.api.credentials import ApiKey
from corkage.api.grpc import health_messages, reflection
from corkage.api.grpc.health import health_methods
from corkage.api.grpc.introspection import introspection_methods
from corkage.api.grpc.kserve import KServeMethods
from corkage.api.grpc.methods import Methods, Streaming, Unary
from corkage.api.grpc.statuses import code_and_text
from corkage.api.sockets import address_of
from corkage.config.server_settings import ServerSettings
from corkage.errors import Unauthenticated
from corkage.service import Service
from corkage_client.wire import inference, introspection

# A grpcio server takes in one call per turn of the event loop, so calls never arrive together and batches stay small.
# Several on one port, among which the kernel spreads the connections, serve about 1.6 times as many.
_ACCEPTORS = 8


def all_services(service: Service) -> dict[str, Methods]:
    reflect = reflection.reflection_methods(
        [inference.DESCRIPTOR, introspection.DESCRIPTOR, health_messages.DESCRIPTOR]
    )
    return {
        "inference.GRPCInferenceService": KServeMethods(service),
        "corkage.v1.Introspection": introspection_methods(service),
        "grpc.health.v1.Health": health_methods(service),
        **dict.fromkeys(reflection.SERVICE_NAMES, reflect),
    }


class GrpcServer:
    def __init__(self, service: Service, sockets: list[socket.socket], key: ApiKey | None) -> None:
        settings = service.settings
        handlers = [
            grpc.method_handlers_generic_handler(
                name,
                {each: _unary(method, _guard(key, name, each)) for each, method in methods.unary.items()}
                | {each: _streaming(method, _guard(key, name, each)) for each, method in methods.streaming.items()},
            )
            for name, methods in all_services(service).items()
        ]
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", service.settings.max_request_bytes),
            ("grpc.max_send_message_length", -1),
            # Book-keeping for a debugging service that is not offered.
            ("grpc.enable_channelz", 0),
        ]
        options = list((dict(options) | settings.grpc_channel_arguments | {"grpc.so_reuseport": 1}).items())
        self._servers = [grpc.aio.server(handlers=handlers, options=options) for _ in range(_ACCEPTORS)]
        # grpcio cannot adopt a socket, and would share a port in use without a word. These have shown that it is free.
        # To grpcio, either wildcard means both.
        addresses = {address_of(listener).replace("[::]", "0.0.0.0") for listener in sockets}
        for listener in sockets:
            listener.close()
        credentials = _tls_credentials(settings)
        for server, address in product(self._servers, addresses):
            if credentials:
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def stop(self, grace_seconds: int) -> None:
        await asyncio.gather(*(server.stop(grace_seconds) for server in self._servers))


def _tls_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not settings.tls_cert or not settings.tls_key:
        return None
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    own = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    return grpc.ssl_server_credentials([own], authority, require_client_auth=bool(authority))


def _guard(key: ApiKey | None, service: str, method: str) -> ApiKey | None:
    """Probes carry no key."""
    return None if service == "grpc.health.v1.Health" or method in ("ServerLive", "ServerReady") else key


def _check(key: ApiKey, context: Any) -> None:
    key.check(dict(context.invocation_metadata()).get("authorization", "").encode())


def _unary(method: Unary, key: ApiKey | None) -> Any:
    async def handle(request: bytes, context: Any) -> bytes:
        try:
            if key:
                _check(key, context)
            return await method(request)
        except Exception as error:
            _fail(context, error)
            return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(method: Streaming, key: ApiKey | None) -> Any:
    async def handle(requests: AsyncIterator[bytes], context: Any) -> None:
        try:
            if key:
                _check(key, context)
        except Unauthenticated as error:
            return _fail(context, error)
        # grpcio does not close a generator whose call was cancelled, so the replies are written here.
        async with aclosing(method(aiter(requests), dict(context.invocation_metadata()))) as replies:
            while True:
                try:
                    reply = await anext(replies)
                except StopAsyncIteration:
                    return None
                except Exception as error:
                    return _fail(context, error)
                try:
                    await context.write(reply)
                except grpc.aio.BaseError:
                    # The client has left.
                    return None

    return grpc.stream_stream_rpc_method_handler(handle)


def _fail(context: Any, error: Exception) -> None:
    """Not `abort`, whose exception keeps the request in a reference cycle."""
    code, text = code_and_text(error)
    context.set_code(code)
    context.set_details(text)
