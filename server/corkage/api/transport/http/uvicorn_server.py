"""Serves the routes with uvicorn's HTTP/1.1 connection. No other module touches uvicorn's internals.

The connection gets bounds on what a client can make it hold, and is mended where real clients trip it.
"""

import asyncio
import socket
import ssl
import time
from email.utils import formatdate
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

import httptools
import uvicorn
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from corkage.api.transport.admission import Admission
from corkage.api.transport.http.exchange import Destination, Headers, HttpExchange
from corkage.api.transport.http.router import Asked, Router
from corkage.api.transport.http.statuses import HttpError, error_response
from corkage.api.transport.messages import Pieces
from corkage.api.transport.slow_clients import PROGRESS_BYTES
from corkage.api.transport.sockets import BACKLOG, GRACE_SECONDS
from corkage.errors import InvalidRequest, TooLarge
from corkage.runtime.byte_budget import ByteReservation

# This is longer than proxies keep an idle connection, so that they never reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 3700
# A larger reply goes out in slices, as the client takes them.
_MOST_BYTES_AT_ONCE = 2**16
_MOST_HEAD_BYTES = 2**16
_BROWSER_HEADERS = (b"origin", b"sec-fetch-site", b"access-control-request-method")
# TLS waits for the client to agree to a close, and an idle one is not listening.
_TLS_CLOSE_SECONDS = 3


class HttpServer:
    """Takes the place of `uvicorn.Server`, which would take over the process's signals and logging."""

    def __init__(
        self, router: Router, sockets: list[socket.socket], admission: Admission, *, plain: bool = False
    ) -> None:
        settings, self._sockets, self._admission, self._state = admission.settings, sockets, admission, ServerState()
        tls: dict[str, Any] = {
            "ssl_certfile": settings.tls_cert,
            "ssl_keyfile": settings.tls_key,
            "ssl_ca_certs": settings.tls_client_ca,
            "ssl_cert_reqs": ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
        }
        self._config = _Config(
            # The connection gives each request to the router, so uvicorn never calls this.
            Response(),
            **({} if plain else tls),
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._config.load()
        self._router = router

    async def start(self) -> None:
        self._update_date()
        create = asyncio.get_running_loop().create_server
        self._servers = [
            await create(self._connect, sock=s, ssl=self._config.ssl, backlog=BACKLOG) for s in self._sockets
        ]

    def _update_date(self) -> None:
        """Every reply has these headers. The list is changed in place, since each open request holds it."""
        self._state.default_headers[:] = [(b"date", formatdate(usegmt=True).encode())]
        self._date_timer = asyncio.get_running_loop().call_later(1, self._update_date)

    def _connect(self) -> "_Connection":
        return _Connection(self._router, self._admission, self._config, self._state)

    def drain(self) -> None:
        """Each connection's next reply closes it, so that a busy client moves on before it can lose a request."""
        self._state.lame_duck = True
        for connection in self._state.connections:
            connection.retire(0)

    async def stop(self) -> None:
        for server in self._servers:
            server.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        deadline = time.monotonic() + GRACE_SECONDS
        while (self._state.connections or self._state.tasks) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(self._state.connections):
            connection.transport.abort()
        self._date_timer.cancel()


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging belongs to the program that hosts the server."""


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait. uvicorn would take in more after each reply."""

    def __init__(self, connection: HttpToolsProtocol) -> None:
        super().__init__(connection.transport)
        self._pipeline = connection.pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _Connection(HttpToolsProtocol):
    cycle: "_Cycle"

    def __init__(self, router: Router, admission: Admission, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._router, self._admission, self._slow_clients = router, admission, admission.slow_clients
        self._is_receiving = self._is_past_head = self._is_watched = self._closes_once_received = False
        self._received = self._head_bytes = self._unsent = 0
        # This counts the requests that have begun, and the pieces of their bodies.
        self._progress = 0
        self._answering: _Cycle | None = None
        self._asked: tuple[Any, ...] = ()

    # Opening and closing.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow, self._address = _Flow(self), (self.client or "-")[0]
        self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self._progress)

    def _close_if_idle(self, last_seen: int) -> None:
        """The connection has one timer. uvicorn makes one for each request, and none before the first."""
        if self._progress == last_seen and (not self.cycle or self.cycle.response_complete):
            self.transport.close()
        else:
            self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self._progress)

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        self._slow_clients.forget(self._give_up_receiving)
        self._slow_clients.forget(self._check_sending)
        self._abandon()
        super().connection_lost(exc)
        # Each refers back to the connection.
        self.pipeline.clear()
        self.cycle = self._answering = None  # type: ignore[assignment]

    def _abandon(self) -> None:
        """uvicorn tells only the last request that it has read, which is another one if they were pipelined."""
        if (cycle := self._answering) and not cycle.response_complete:
            cycle.message_event.set()
            cycle.leave()

    # Receiving.

    def data_received(self, data: bytes) -> None:
        progress, unread = self._progress, data
        while unread:
            try:
                self.parser.feed_data(unread)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(InvalidRequest("Unsupported method - CONNECT"))
                unread = self._without_upgrade() + unread[upgrade.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(InvalidRequest("Invalid HTTP request"))
        # Most requests are whole within one read, and are never watched.
        if not self._is_receiving:
            return None
        self._head_bytes = self._head_bytes + len(data) if progress == self._progress else 0
        if self._head_bytes > _MOST_HEAD_BYTES:
            text = f"Request too large - Expected: at most {_MOST_HEAD_BYTES} bytes of headers"
            return self._refuse(HttpError(431, TooLarge.code, text))
        self._received += len(data)
        if self._received >= PROGRESS_BYTES or not self._is_watched:
            self._received, self._is_watched = 0, True
            self._slow_clients.watch(self._give_up_receiving)
        return None

    def _without_upgrade(self) -> bytes:
        """Rewrites the head for a new parser. Java and `curl --http2` offer h2c, and would lose their body."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([*lines, b"", b""])

    def on_message_begin(self) -> None:
        self.url, self.headers, self._is_receiving, self._is_past_head = b"", [], True, False
        self._progress += 1

    def on_header(self, name: bytes, value: bytes) -> None:
        # The parser leaves the white space after a value in it.
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, fields = self.parser, self.headers
        if parser.should_upgrade():
            return
        headers, version = dict(fields), parser.get_http_version()
        if len(headers) == len(fields) and b"host" in headers:
            hosts = [headers[b"host"]]
        else:
            hosts = [value for name, value in fields if name == b"host"]
        asked = parser.get_method(), self.url, version, hosts, *map(headers.get, _BROWSER_HEADERS)
        if asked != self._asked:
            self._asked, self._destination = asked, self._router.destination(Asked(*asked))  # type: ignore[arg-type]
        earlier, self.cycle = self.cycle, _Cycle(self, self._destination, headers, self._admission)
        # Closing with a body unread resets the connection, and the client never sees why it was refused.
        self._closes_once_received = version == "1.0" or not parser.should_keep_alive() or self.server_state.lame_duck
        self._is_past_head, self._progress_at_head = True, self._progress
        if earlier is None or earlier.response_complete:
            self._answering = self.cycle
            self.cycle.begin(self._address)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((self.cycle, self.app))

    def on_body(self, body: bytes) -> None:
        self._progress += 1
        if not (cycle := self.cycle).response_complete:
            cycle.body += body
            cycle.message_event.set()
            if len(cycle.body) > HIGH_WATER_LIMIT:
                self.flow.pause_reading()

    def on_message_complete(self) -> None:
        if not self._is_past_head:
            # It has offered an upgrade, and is about to be read again.
            return
        self._is_receiving = self.cycle.more_body = False
        self.cycle.message_event.set()
        if self._is_watched:
            self._is_watched = False
            self._slow_clients.forget(self._give_up_receiving)
        if self._closes_once_received:
            self.shutdown()
        if self.flow.read_paused:
            # Only a connection that is read shows that its client has left.
            self.flow.resume_reading()

    def _give_up_receiving(self) -> None:
        if self.flow.read_paused or (self.cycle and not self._is_past_head and not self.cycle.response_complete):
            # The wait is ours: an earlier request on the connection is still being answered.
            self._slow_clients.watch(self._give_up_receiving)
        else:
            self._refuse(self._slow_clients.refusal())

    def _refuse(self, error: Exception) -> None:
        cycle, (status, headers, body) = self.cycle, error_response(self._admission.failure(error))
        # It must not land in or after another reply to the same request, nor pass for that of an earlier one.
        is_current = self._is_past_head and cycle is self._answering
        if not cycle or (not cycle.response_started if is_current else cycle.response_complete):
            self.write_whole(status, headers, b"".join(body), keep_alive=False)
        self._abandon()
        self.transport.close()

    # Answering.

    def write_whole(self, status: int, headers: Headers, body: bytes, *, keep_alive: bool) -> None:
        head = _head(status, *self.server_state.default_headers, *headers)
        closing = b"" if keep_alive else b"connection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n%b\r\n%b" % (head, len(body), closing, body))

    def on_response_complete(self) -> None:
        if self.pipeline and not self.transport.is_closing():
            self._answering = cycle = cast(_Cycle, self.pipeline.pop()[0])
            cycle.begin(self._address)
        elif (
            self._is_receiving
            and self._is_past_head
            and self.cycle.expects_continue
            and self._progress == self._progress_at_head
        ):
            # It was refused before it sent its body, and its next request would be taken for that.
            self.transport.close()
        if self.flow.read_paused:
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_sending()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._slow_clients.forget(self._check_sending)

    def _watch_sending(self) -> None:
        self._unsent = self.transport.get_write_buffer_size()
        self._slow_clients.watch(self._check_sending)

    def _check_sending(self) -> None:
        if self.transport.get_write_buffer_size() <= self._unsent - PROGRESS_BYTES:
            self._watch_sending()
        else:
            self.transport.abort()


@lru_cache(maxsize=64)
def _head(status: int, *headers: tuple[bytes, bytes]) -> bytes:
    """Within a second, nearly all replies start alike."""
    return STATUS_LINE[status] + b"".join([b"%b: %b\r\n" % header for header in headers])


class _Unheard:
    """Stands in for a cycle's event until something waits for that, which few requests need."""

    set = staticmethod(tuple)


def _of_connection(attribute: str) -> Any:
    return property(attrgetter(f"_connection.{attribute}"))


class _Cycle(RequestResponseCycle, HttpExchange):
    """uvicorn's cycle, with its state left to these defaults, since most requests need little of it."""

    access_log = response_started = response_complete = waiting_for_100_continue = False
    keep_alive = more_body = True
    chunked_encoding, expected_content_length = None, 0
    message_event: Any = _Unheard
    transport, flow, on_response = map(_of_connection, ["transport", "flow", "on_response_complete"])
    default_headers = _of_connection("server_state.default_headers")

    def __init__(
        self, connection: _Connection, destination: Destination, headers: dict[bytes, bytes], admission: Admission
    ) -> None:
        self._connection, self.destination, self.headers, self.admission = connection, destination, headers, admission
        self.body, self.memory = bytearray(), ByteReservation(admission.budget)

    @property
    def scope(self) -> Any:  # type: ignore[override]
        return {"method": self.destination.method}

    @property
    def expects_continue(self) -> bool:
        return self.headers.get(b"expect", b"").lower() == b"100-continue"

    def short_body(self) -> bytes | None:
        if self.more_body or len(self.body) > self.admission.short_bytes or b"content-encoding" in self.headers:
            return None
        return bytes(self.body)

    async def next_chunk(self) -> tuple[bytes, bool]:
        if self.message_event is _Unheard:
            self.message_event, self.waiting_for_100_continue = asyncio.Event(), self.expects_continue
            if self.body or not self.more_body:
                self.message_event.set()
        if (message := await self.receive())["type"] != "http.request":
            raise ClientDisconnect
        return message["body"], message["more_body"]

    def write_at_once(self, status: int, headers: Headers, body: Pieces) -> bool:
        connection, destination = self._connection, self.destination
        if self.response_started:
            # An error cannot take the place of a reply that has begun, so the client must see that cut off.
            connection.transport.close()
        if connection.transport.is_closing():
            return True
        has_no_body = status == 204 or destination.method == "HEAD"
        if has_no_body or connection.flow.write_paused or sum(map(len, body)) > _MOST_BYTES_AT_ONCE:
            return False
        connection.write_whole(status, headers + destination.headers, b"".join(body), keep_alive=self.keep_alive)
        self.response_started = self.response_complete = True
        if self.record:
            self.record.status = status
        if not self.keep_alive:
            connection.transport.close()
        connection.on_response_complete()
        return True

    def start_task(self, work: Any) -> None:
        tasks = self._connection.tasks
        tasks.add(task := self._connection.loop.create_task(work))
        task.add_done_callback(tasks.discard)
