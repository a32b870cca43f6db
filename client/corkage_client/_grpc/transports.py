"""Channels for gRPC. Messages pass through them as bytes."""

from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import Any

import grpc

from corkage_client._errors import ConnectionFailed, Error, error_for
from corkage_client._protocol import Endpoint

Request = tuple[str, bytes]

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # By default a server that was away for a while is not tried again for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # The calls decide for themselves what to repeat, and gRPC's machinery for it costs time on every call.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
# gRPC's own words for a call that never had a connection.
_NEVER_SENT = ("failed to connect to all", "connections to all backends failing", "errors resolving", "DNS resolution")
# Asks for a stream's failure as a status, which has a code, and not as a text within a reply.
_ERRORS_AS_STATUS = (("triton_grpc_error", "true"),)


class _Channel:
    def __init__(self, endpoint: Endpoint, library: Any) -> None:
        self._endpoint, self._library = endpoint, library
        self._metadata = (("authorization", f"Bearer {endpoint.api_key}"),) if endpoint.api_key else ()
        self._credentials = None
        if endpoint.uses_tls:
            files = endpoint.ca_file, endpoint.key_file or endpoint.cert_file, endpoint.cert_file
            self._credentials = grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
        self._opened: Any = None
        self._methods: dict[str, Any] = {}

    def _open(self) -> Any:
        """On first use, since an asynchronous channel belongs to the event loop that it is made on."""
        if self._opened is None:
            if self._credentials:
                self._opened = self._library.secure_channel(self._endpoint.authority, self._credentials, _OPTIONS)
            else:
                self._opened = self._library.insecure_channel(self._endpoint.authority, _OPTIONS)
        return self._opened

    def _call(self, request: Request, timeout: float | None) -> Any:
        path, message = request
        if path not in self._methods:
            # As gRPC's generated stubs do, which spares each call a lookup of its path.
            self._methods[path] = self._open().unary_unary(path, _registered_method=True)
        return self._methods[path](message, timeout=timeout, metadata=self._metadata or None)

    def _start_stream(self, request: Request, timeout: float | None) -> Any:
        path, message = request
        return self._open().unary_stream(path)(message, timeout=timeout, metadata=self._metadata + _ERRORS_AS_STATUS)

    def _translated(self, error: Any) -> Error:
        code, text = error.code().name, error.details() or ""
        if code == "UNAVAILABLE" and text.startswith(_NEVER_SENT):
            hint = ". For the REST port, use http://" if "http1.x" in text else ""
            return ConnectionFailed(f"Cannot connect to {self._endpoint.url}: {text}{hint}")
        return error_for(code, text or code)

    def _forget(self) -> Any:
        opened, self._opened, self._methods = self._opened, None, {}
        return opened


class GrpcTransport(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, grpc)
        self._open()

    def send(self, request: Request, timeout: float | None) -> Any:
        try:
            return self._call(request, timeout)
        except grpc.RpcError as error:
            raise self._translated(error) from None

    def stream(self, request: Request, timeout: float | None) -> Generator[bytes, None, None]:
        call = self._start_stream(request, timeout)
        try:
            yield from call
        except grpc.RpcError as error:
            raise self._translated(error) from None
        finally:
            call.cancel()

    def close(self) -> None:
        if opened := self._forget():
            opened.close()


class AsyncGrpcTransport(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, grpc.aio)

    async def send(self, request: Request, timeout: float | None) -> Any:
        try:
            return await self._call(request, timeout)
        except grpc.RpcError as error:
            raise self._translated(error) from None

    async def stream(self, request: Request, timeout: float | None) -> AsyncGenerator[bytes, None]:
        call = self._start_stream(request, timeout)
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply
        except grpc.RpcError as error:
            raise self._translated(error) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        if opened := self._forget():
            await opened.close()
