"""Runs the gRPC methods on grpcio."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any
from urllib.parse import unquote

import grpc

from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc.methods import GrpcExchange, Method
from corkage.api.transport.grpc.statuses import grpc_status
from corkage.api.transport.messages import Body, Pieces, decompress
from corkage.api.transport.sockets import GRACE_SECONDS, address_of
from corkage.config.server_settings import ServerSettings
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.process import return_freed_memory
from corkage.runtime.threads import offload_if_large

# A grpcio server takes in one call per turn of the event loop, so calls never arrive together and batches stay small.
# Several on one port, among which the kernel spreads the connections, serve about 1.6 times as many.
_ACCEPTORS = 8
_HUGE_BYTES = 2**26
_UNLIMITED = 2**31 - 1
# grpcio does not say whether a message is compressed, but its first byte does. As a protobuf tag, gzip's is invalid,
# and zlib's names a field that no request has.
_CODINGS = {b"\x1f": b"gzip", b"\x78": b"deflate"}

# It gives the reply, or None if it has set an error status.
Handler = Callable[[Any, Any], Awaitable[bytes | None]]


class GrpcioServer:
    """The gRPC transport that has no limits of its own on a connection, and takes grpcio's settings."""

    def __init__(self, methods: dict[str, Method], sockets: list[socket.socket], admission: Admission) -> None:
        self._admission, settings, self._loop = admission, admission.settings, asyncio.get_running_loop()
        handlers = [_ByPath({path: self._handler(path, method) for path, method in methods.items()})]
        options: dict[str, int | str] = {
            "grpc.max_receive_message_length": settings.max_request_bytes,
            "grpc.max_send_message_length": -1,
            # Channelz keeps books for a debugging service that is not offered.
            "grpc.enable_channelz": 0,
            # grpcio would decompress on the event loop, outside the budget and whatever the method's limit.
            "grpc.per_message_decompression": 0,
            # Past these, grpcio answers a bare CANCELLED to calls that the event loop has yet to take. Overload is for
            # the queues and the budget to refuse, since they count it and give a status that clients retry.
            "grpc.server.max_pending_requests": _UNLIMITED,
            "grpc.server.max_pending_requests_hard_limit": _UNLIMITED,
            "grpc.server_max_unrequested_time_in_server": _UNLIMITED,
        }
        options |= settings.grpc_channel_arguments | {"grpc.so_reuseport": 1}
        self._servers = [grpc.aio.server(handlers=handlers, options=list(options.items())) for _ in range(_ACCEPTORS)]
        # To grpcio, either wildcard address means both.
        addresses = {address_of(listener).replace("[::]", "0.0.0.0") for listener in sockets}
        # grpcio cannot adopt a socket, and would silently share a port that is in use. Our own bind has proved the
        # port free, so it can be released for grpcio.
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

    def _handler(self, path: str, method: Method) -> Any:
        handle: Handler = partial(self._answer, path, method)
        if method.is_streaming:
            return grpc.stream_stream_rpc_method_handler(handle)
        # Even a single request is taken as a stream, or grpcio would read all of it before it could be refused.
        return grpc.stream_unary_rpc_method_handler(partial(_reply_or_abort, handle))

    async def _answer(self, path: str, method: Method, _: object, context: Any) -> bytes | None:
        exchange = _GrpcioCall(method, self._admission, self._loop, context)
        if not (observer := self._admission.observer):
            return await self._reply(exchange, context)
        client = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        exchange.record = record = observer.begin(client, "gRPC", path, exchange.headers)
        try:
            reply = await self._reply(exchange, context)
            record.status = code.name if isinstance(code := context.code(), grpc.StatusCode) else "OK"
            return reply
        finally:
            observer.end(record)

    async def _reply(self, exchange: GrpcExchange, context: Any) -> bytes | None:
        # grpcio sends a unary reply after the handler has returned.
        context.add_done_callback(lambda _, memory=exchange.memory: memory.close())
        try:
            return await _joined(pieces) if (pieces := await exchange.run()) else b""
        except grpc.aio.BaseError:
            # The client has left, or has been given up on.
            if exchange.method.is_streaming:
                context.set_code(grpc.StatusCode.CANCELLED)
            return b""
        except Exception as error:
            code, text, trailers = grpc_status(self._admission.failure(error))
            context.set_code(grpc.StatusCode[code.name])
            context.set_details(text)
            context.set_trailing_metadata(trailers)
            return None


async def _reply_or_abort(handle: Handler, requests: Any, context: Any) -> bytes | None:
    """Only `abort` ends a unary call with no headers before its status, and clients retry no call that has had some."""
    if (reply := await handle(requests, context)) is None:
        try:
            await context.abort(context.code(), context.details(), context.trailing_metadata())
        except grpc.aio.AbortError as aborted:
            # grpcio keeps the exception, whose traceback would keep the call and its buffers in a reference cycle.
            context.add_done_callback(lambda _, error=aborted: error.with_traceback(None))
            raise
    return reply


class _GrpcioCall(GrpcExchange):
    def __init__(self, method: Method, admission: Admission, loop: asyncio.AbstractEventLoop, context: Any) -> None:
        super().__init__(method, admission, loop)
        self._context = context

    @cached_property
    def headers(self) -> Mapping[bytes, bytes]:  # type: ignore[override]
        metadata = self._context.invocation_metadata()
        return {name.encode(): value.encode() for name, value in metadata if isinstance(value, str)}

    async def read(self, memory: ByteReservation) -> Body | None:
        if not self.method.is_streaming:
            if self.method.carries_tensors:
                # Its size shows only once it is read, and under overload most would be read just to be refused.
                memory.check(self.admission.budget.limit // 16)
            self.admission.slow_clients.watch(self._give_up)
        try:
            message = await self._context.read()
        finally:
            self.admission.slow_clients.forget(self._give_up)
        if message is grpc.aio.EOF:
            return None
        self.limit.check(len(message))
        memory.add(len(message))
        if len(message) > _HUGE_BYTES:
            # grpcio has just freed two copies of it, in pieces that the allocator would keep.
            await asyncio.to_thread(return_freed_memory)
        coding = _CODINGS.get(message[:1])
        return await decompress(message, coding, self.limit, memory) if coding else message

    async def write(self, pieces: Pieces) -> None:
        try:
            await self._context.write(await _joined(pieces))
        except grpc.aio.BaseError:
            await self._abandon()

    def _give_up(self) -> None:
        async def abort() -> None:
            code, text, trailers = grpc_status(self.admission.failure(self.admission.slow_clients.refusal()))
            with suppress(grpc.aio.BaseError):
                await self._context.abort(grpc.StatusCode[code.name], text, trailers)

        self._aborting = asyncio.create_task(abort())


class _ByPath(grpc.GenericRpcHandler):
    def __init__(self, handlers: dict[str, Any]) -> None:
        self._handlers = handlers

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handlers.get(handler_call_details.method)


def _joined(pieces: Pieces) -> Awaitable[bytes]:
    return offload_if_large(sum(map(len, pieces)), b"".join, pieces)


def _tls_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not settings.tls_cert or not settings.tls_key:
        return None
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    own = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    return grpc.ssl_server_credentials([own], authority, require_client_auth=bool(authority))
