"""Runs the gRPC methods on grpcio."""

import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from corkage.api.grpc import health_messages, reflection
from corkage.api.grpc.health import health_methods
from corkage.api.grpc.kserve import KServeMethods
from corkage.api.grpc.methods import Methods, Streaming, Unary
from corkage.api.grpc.statuses import code_and_text
from corkage.api.sockets import address_of
from corkage.service import Service
from corkage_client.wire import inference


def all_services(service: Service) -> dict[str, Methods]:
    reflect = reflection.reflection_methods([inference.DESCRIPTOR, health_messages.DESCRIPTOR])
    return {
        "inference.GRPCInferenceService": KServeMethods(service),
        "grpc.health.v1.Health": health_methods(service),
        **dict.fromkeys(reflection.SERVICE_NAMES, reflect),
    }


class GrpcServer:
    def __init__(self, service: Service, sockets: list[socket.socket]) -> None:
        self._server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", service.settings.max_request_bytes),
                ("grpc.max_send_message_length", -1),
                # Otherwise a second server on the same port starts without a word and takes half the connections.
                ("grpc.so_reuseport", 0),
                # Book-keeping for a debugging service that is not offered.
                ("grpc.enable_channelz", 0),
            ]
        )
        for name, methods in all_services(service).items():
            handlers = {key: _unary(method) for key, method in methods.unary.items()}
            handlers |= {key: _streaming(method) for key, method in methods.streaming.items()}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        # grpcio cannot adopt a socket. These have shown that the addresses are free, with a clear error if not.
        addresses = list(map(address_of, sockets))
        for listener in sockets:
            listener.close()
        # To grpcio, either wildcard means both.
        for address in dict.fromkeys(address.replace("[::]", "0.0.0.0") for address in addresses):
            self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_seconds: int) -> None:
        await self._server.stop(grace_seconds)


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
