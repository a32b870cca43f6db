"""Runs the gRPC methods on grpcio."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import product
from typing import Any

import grpc

from corkage.api.grpc import health_messages, reflection
from corkage.api.grpc.health import health_methods
from corkage.api.grpc.introspection import introspection_methods
from corkage.api.grpc.kserve import KServeMethods
from corkage.api.grpc.methods import Methods, Streaming, Unary
from corkage.api.grpc.statuses import code_and_text
from corkage.api.sockets import address_of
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
    def __init__(self, service: Service, sockets: list[socket.socket]) -> None:
        handlers = [
            grpc.method_handlers_generic_handler(
                name,
                {key: _unary(method) for key, method in methods.unary.items()}
                | {key: _streaming(method) for key, method in methods.streaming.items()},
            )
            for name, methods in all_services(service).items()
        ]
        options = [
            ("grpc.max_receive_message_length", service.settings.max_request_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", 1),
            # Book-keeping for a debugging service that is not offered.
            ("grpc.enable_channelz", 0),
        ]
        self._servers = [grpc.aio.server(handlers=handlers, options=options) for _ in range(_ACCEPTORS)]
        # grpcio cannot adopt a socket, and would share a port in use without a word. These have shown that it is free.
        # To grpcio, either wildcard means both.
        addresses = {address_of(listener).replace("[::]", "0.0.0.0") for listener in sockets}
        for listener in sockets:
            listener.close()
        for server, address in product(self._servers, addresses):
            server.add_insecure_port(address)

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def stop(self, grace_seconds: int) -> None:
        await asyncio.gather(*(server.stop(grace_seconds) for server in self._servers))


def _unary(method: Unary) -> Any:
    async def handle(request: bytes, context: Any) -> bytes:
        try:
            return await method(request)
        except Exception as error:
            _fail(context, error)
            return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(method: Streaming) -> Any:
    async def handle(requests: AsyncIterator[bytes], context: Any) -> None:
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
