"""Runs the gRPC methods on grpcio."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from itertools import product
from typing import Any
from urllib.parse import unquote

import grpc

from corkage.api.transport.grpc.calls import Route, observed_call
from corkage.api.transport.grpc.statuses import code_and_text
from corkage.api.transport.slow_clients import SlowClients
from corkage.api.transport.sockets import GRACE_SECONDS, address_of
from corkage.config.server_settings import ServerSettings
from corkage.errors import InvalidRequest
from corkage.runtime.byte_budget import IN_FLIGHT
from corkage.runtime.process import return_freed_memory
from corkage.telemetry.calls import are_observed

# A grpcio server takes in one call per turn of the event loop, so calls never arrive together and batches stay small.
# Several on one port, among which the kernel spreads the connections, serve about 1.6 times as many.
_ACCEPTORS = 8
_HUGE_BYTES = 2**26

Handler = Callable[[Any, Any], Awaitable[bytes | None]]


class GrpcioServer:
    def __init__(self, routes: dict[str, Route], sockets: list[socket.socket], settings: ServerSettings) -> None:
        self._settings, self._slow_clients = settings, SlowClients(settings.client_timeout_seconds)
        self._aborting: set[asyncio.Task[None]] = set()
        handlers = [_ByPath({path: self._handler(path, route) for path, route in routes.items()})]
        options: dict[str, int | str] = {
            "grpc.max_receive_message_length": settings.max_request_bytes,
            "grpc.max_send_message_length": -1,
            # Book-keeping for a debugging service that is not offered.
            "grpc.enable_channelz": 0,
        }
        options |= settings.grpc_channel_arguments | {"grpc.so_reuseport": 1}
        self._servers = [grpc.aio.server(handlers=handlers, options=list(options.items())) for _ in range(_ACCEPTORS)]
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

    def drain(self) -> None:
        """grpcio sends GOAWAY only as it stops, or when a connection reaches `grpc.max_connection_age_ms`."""

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(GRACE_SECONDS) for server in self._servers))

    def _handler(self, path: str, route: Route) -> Any:
        handle: Handler = partial(self._unary if route.unary else _streaming, route)
        if are_observed(access_log=self._settings.access_log):
            handle = partial(self._observe, path, handle)
        # Even a single request is taken as a stream, or grpcio would read all of it before the handler could refuse it.
        return (grpc.stream_unary_rpc_method_handler if route.unary else grpc.stream_stream_rpc_method_handler)(handle)

    async def _observe(self, path: str, handle: Handler, requests: Any, context: Any) -> bytes | None:
        client = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        metadata = dict(context.invocation_metadata())
        with observed_call(path, client, metadata, access_log=self._settings.access_log) as call:
            reply = await handle(requests, context)
            call.status = code.name if isinstance(code := context.code(), grpc.StatusCode) else "OK"
        return reply

    async def _unary(self, route: Route, _: object, context: Any) -> bytes:
        assert route.unary
        try:
            if route.key:
                route.key.check(dict(context.invocation_metadata()).get("authorization", "").encode())
            if route.is_inference:
                # Its size shows only once it is read, and under overload most would be read just to be refused.
                IN_FLIGHT.check(IN_FLIGHT.limit // 16)
            self._slow_clients.watch(give_up := partial(self._give_up, context))
            try:
                request = await context.read()
            finally:
                self._slow_clients.forget(give_up)
            if request is grpc.aio.EOF:
                raise InvalidRequest("Invalid message - the call ended without one")
            if len(request) > _HUGE_BYTES:
                # grpcio has just freed two copies of it, in pieces that the allocator would keep.
                await asyncio.to_thread(return_freed_memory)
            pieces = await route.unary(request)
            # Or a large request would still be held while its reply is copied twice.
            del request
            return b"".join(pieces)
        except grpc.aio.BaseError:
            # It has been given up on, or the client has left.
            return b""
        except Exception as error:
            _fail(context, error)
            return b""

    def _give_up(self, context: Any) -> None:
        async def abort() -> None:
            with suppress(grpc.aio.BaseError):
                await context.abort(*code_and_text(self._slow_clients.refusal()))

        self._aborting.add(task := asyncio.create_task(abort()))
        task.add_done_callback(self._aborting.discard)


class _ByPath(grpc.GenericRpcHandler):
    def __init__(self, handlers: dict[str, Any]) -> None:
        self._handlers = handlers

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handlers.get(handler_call_details.method)


def _tls_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not settings.tls_cert or not settings.tls_key:
        return None
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    own = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    return grpc.ssl_server_credentials([own], authority, require_client_auth=bool(authority))


async def _streaming(route: Route, requests: Any, context: Any) -> None:
    assert route.streaming
    metadata = dict(context.invocation_metadata())
    try:
        if route.key:
            route.key.check(metadata.get("authorization", "").encode())
        # grpcio does not close a generator whose call was cancelled, so the replies are written here.
        async with aclosing(route.streaming(aiter(requests), metadata)) as replies:
            async for reply in replies:
                await context.write(b"".join(reply))
    except grpc.aio.BaseError:
        # The client has left.
        context.set_code(grpc.StatusCode.CANCELLED)
    except Exception as error:
        _fail(context, error)


def _fail(context: Any, error: Exception) -> None:
    """Not `abort`, whose exception keeps the request in a reference cycle."""
    code, text = code_and_text(error)
    context.set_code(code)
    context.set_details(text)
