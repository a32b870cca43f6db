"""Channels for gRPC. Messages pass through them as bytes."""

from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import Any

import grpc

from corkage_client._errors import ConnectionFailed, Error
from corkage_client.transports import Endpoint, error_for
from corkage_client.wire.error_codes import ERROR_CODE

Request = tuple[str, bytes]

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # By default a server that was away for a while is not tried again for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # With no policy this repeats only calls that the server never saw, as when it renews a connection or stops.
    ("grpc.enable_retries", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
# gRPC's own words for a call that never had a connection.
_NEVER_SENT = ("failed to connect to all", "connections to all backends failing", "errors resolving", "DNS resolution")
# Asks for a stream's failure as a status, which has a code, and not as a text within a reply.
_ERRORS_AS_STATUS = (("triton_grpc_error", "true"),)


class _Channels:
    """One for single calls, and one for each open stream, since an unread stream can hold up its whole connection."""

    def __init__(self, endpoint: Endpoint, library: Any) -> None:
        self._endpoint, self._library = endpoint, library
        self._metadata = (("authorization", f"Bearer {endpoint.api_key}"),) if endpoint.api_key else ()
        self._credentials = None
        if endpoint.uses_tls:
            files = endpoint.ca_file, endpoint.key_file or endpoint.cert_file, endpoint.cert_file
            self._credentials = grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
        self._opened: set[Any] = set()
        self._for_calls: Any = None
        self._idle_for_streams: list[Any] = []
        self._methods: dict[str, Any] = {}

    def _open(self) -> Any:
        if self._credentials:
            channel = self._library.secure_channel(self._endpoint.authority, self._credentials, _OPTIONS)
        else:
            channel = self._library.insecure_channel(self._endpoint.authority, _OPTIONS)
        self._opened.add(channel)
        return channel

    def _channel_for_calls(self) -> Any:
        """On first use, since an asynchronous channel belongs to the event loop that it is made on."""
        if self._for_calls is None:
            self._for_calls = self._open()
        return self._for_calls

    def _call(self, request: Request, timeout: float | None) -> Any:
        path, message = request
        if path not in self._methods:
            # As gRPC's generated stubs do, which spares each call a lookup of its path.
            self._methods[path] = self._channel_for_calls().unary_unary(path, _registered_method=True)
        return self._methods[path](message, timeout=timeout, metadata=self._metadata or None)

    def _start_stream(self, request: Request, timeout: float | None) -> tuple[Any, Any]:
        """The channel and the call."""
        try:
            channel = self._idle_for_streams.pop()
        except IndexError:
            channel = self._open()
        path, message = request
        metadata = self._metadata + _ERRORS_AS_STATUS
        return channel, channel.unary_stream(path)(message, timeout=timeout, metadata=metadata)

    def _end_stream(self, channel: Any, call: Any) -> None:
        call.cancel()
        if channel in self._opened:
            self._idle_for_streams.append(channel)

    def _retired(self, channel: Any) -> Any:
        """A channel that has failed may be backing off, and would fail the next stream though the server is back."""
        self._opened.discard(channel)
        return channel

    def _translated(self, error: Any) -> Error:
        code, text = error.code().name, error.details() or ""
        if code == "UNAVAILABLE" and text.startswith(_NEVER_SENT):
            hint = ". For the REST port, use http://" if "http1.x" in text else ""
            return ConnectionFailed(f"Cannot connect to {self._endpoint.url}: {text}{hint}")
        return error_for(code, text or code, dict(tuple(error.trailing_metadata() or ())).get(ERROR_CODE))

    def _forget(self) -> set[Any]:
        opened, self._opened = self._opened, set()
        self._for_calls, self._idle_for_streams, self._methods = None, [], {}
        return opened


class GrpcTransport(_Channels):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, grpc)
        self._channel_for_calls()

    def send(self, request: Request, timeout: float | None) -> Any:
        try:
            return self._call(request, timeout)
        except grpc.RpcError as error:
            raise self._translated(error) from None

    def stream(self, request: Request, timeout: float | None) -> Generator[bytes, None, None]:
        channel, call = self._start_stream(request, timeout)
        try:
            yield from call
        except grpc.RpcError as error:
            self._retired(channel).close()
            raise self._translated(error) from None
        finally:
            self._end_stream(channel, call)

    def close(self) -> None:
        for channel in self._forget():
            channel.close()


class AsyncGrpcTransport(_Channels):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, grpc.aio)

    async def send(self, request: Request, timeout: float | None) -> Any:
        try:
            return await self._call(request, timeout)
        except grpc.RpcError as error:
            raise self._translated(error) from None

    async def stream(self, request: Request, timeout: float | None) -> AsyncGenerator[bytes, None]:
        channel, call = self._start_stream(request, timeout)
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply
        except grpc.RpcError as error:
            await self._retired(channel).close()
            raise self._translated(error) from None
        finally:
            self._end_stream(channel, call)

    async def close(self) -> None:
        for channel in self._forget():
            await channel.close()
