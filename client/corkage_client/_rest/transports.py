"""Connections for HTTP, kept alive between calls. Each carries one call at a time."""

import asyncio
import select
import socket
import ssl
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing

from corkage_client._errors import ConnectionFailed, Error, Timeout, Unavailable
from corkage_client._forks import RESET_AFTER_FORK
from corkage_client._rest.messages import Response, RestRequest
from corkage_client.transports import Endpoint

_READ_BYTES = 2**16
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.uses_tls:
        return None
    context = ssl.create_default_context(cafile=endpoint.ca_file)
    if endpoint.cert_file:
        context.load_cert_chain(endpoint.cert_file, endpoint.key_file)
    return context


def _translated(error: OSError, endpoint: Endpoint, *, was_connected: bool) -> Error:
    if isinstance(error, TimeoutError):
        return Timeout(f"{endpoint.url} did not answer in time")
    if was_connected:
        return Unavailable(f"The connection to {endpoint.url} was lost: {error}")
    return ConnectionFailed(f"Cannot connect to {endpoint.url}: {error}")


def _is_event_stream(response: Response) -> bool:
    return response.status == 200 and response.headers.get(b"content-type", b"").startswith(b"text/event-stream")


class RestTransport:
    """Sends HTTP requests over a pool of blocking sockets. Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._tls = endpoint, _tls_context(endpoint)
        self._idle: list[socket.socket] = []
        RESET_AFTER_FORK.add(self)

    def forget_inherited(self) -> None:
        # Closing the child's copy of a socket sends nothing, so the parent's connection survives.
        self.close()

    def send(self, request: RestRequest, timeout: float | None) -> Response:
        *_, response = self._exchange(request, timeout)
        return response

    def stream(self, request: RestRequest, timeout: float | None) -> Generator[bytes | Response, None, None]:
        with closing(self._exchange(request, timeout)) as progress:
            for response in progress:
                if _is_event_stream(response):
                    yield from response.take_events()
                elif response.is_complete:
                    yield response

    def _exchange(self, request: RestRequest, timeout: float | None) -> Generator[Response, None, None]:
        """Sends the request, and yields the response each time that more of it has arrived."""
        deadline = None if timeout is None else time.monotonic() + timeout
        response, connection = Response(), None
        try:
            connection = self._reusable() or self._connect(timeout)
            try:
                for piece in request.pieces():
                    connection.settimeout(_left_until(deadline))
                    connection.sendall(piece)
            except ConnectionError:
                # A server may refuse a request before it has read it all, and its reason is still there to read.
                pass
            while not response.is_complete:
                connection.settimeout(_left_until(deadline))
                if response.space is None:
                    response.feed(connection.recv(_READ_BYTES))
                else:
                    response.filled(connection.recv_into(response.space))
                yield response
        except Error:
            raise
        except OSError as error:
            raise _translated(error, self._endpoint, was_connected=connection is not None) from None
        finally:
            response.release()
            if connection and response.is_complete and response.keeps_alive:
                self._idle.append(connection)
            elif connection:
                connection.close()

    def _reusable(self) -> socket.socket | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            # An idle connection has something to read only if the server has closed it.
            if not _is_readable(connection):
                return connection
            connection.close()

    def _connect(self, timeout: float | None) -> socket.socket:
        connection = socket.create_connection((self._endpoint.host, self._endpoint.port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(connection, server_hostname=self._endpoint.host) if self._tls else connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _is_readable(connection: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([connection], [], [], 0)[0])
    # Unlike `select`, `poll` works with descriptors of 1024 and above.
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _left_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 1e-6)


class AsyncRestTransport:
    """Sends HTTP requests over a pool of asyncio connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._tls = endpoint, _tls_context(endpoint)
        self._idle: list[_Streams] = []

    async def send(self, request: RestRequest, timeout: float | None) -> Response:
        return [response async for response in self._exchange(request, timeout)][-1]

    async def stream(self, request: RestRequest, timeout: float | None) -> AsyncGenerator[bytes | Response, None]:
        async with aclosing(self._exchange(request, timeout)) as progress:
            async for response in progress:
                if _is_event_stream(response):
                    for event in response.take_events():
                        yield event
                elif response.is_complete:
                    yield response

    async def _exchange(self, request: RestRequest, timeout: float | None) -> AsyncGenerator[Response, None]:
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        response, streams = Response(), None
        try:
            async with asyncio.timeout_at(deadline):
                reader, writer = streams = self._reusable() or await self._connect()
            for piece in request.pieces():
                writer.write(piece)
            while not response.is_complete:
                async with asyncio.timeout_at(deadline):
                    response.feed(await reader.read(2**22))
                yield response
        except Error:
            raise
        except OSError as error:
            raise _translated(error, self._endpoint, was_connected=streams is not None) from None
        finally:
            response.release()
            was_all_sent = streams and not streams[1].transport.get_write_buffer_size()
            if streams and was_all_sent and response.is_complete and response.keeps_alive:
                self._idle.append(streams)
            elif streams:
                streams[1].transport.abort()

    def _reusable(self) -> _Streams | None:
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.transport.abort()
        return None

    async def _connect(self) -> _Streams:
        return await asyncio.open_connection(self._endpoint.host, self._endpoint.port, ssl=self._tls, limit=2**22)

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()
