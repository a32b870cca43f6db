"""Serves an ASGI application with uvicorn's HTTP/1.1 connection. No other module touches uvicorn's internals.

The connection gets bounds on what a client can make it hold, and is mended where real clients trip it.
"""

import asyncio
import socket
import ssl
import time
from email.utils import formatdate
from typing import Any

import httptools
import uvicorn
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from corkage.api.transport.admission import Admission
from corkage.api.transport.http.exchange import CANCEL_ON_DISCONNECT, HttpExchange, HttpResponse, content_length
from corkage.api.transport.http.router import Match, Router
from corkage.api.transport.http.statuses import HttpError, error_response
from corkage.api.transport.messages import Body, SizeLimit, slices
from corkage.api.transport.slow_clients import PROGRESS_BYTES
from corkage.api.transport.sockets import BACKLOG, GRACE_SECONDS
from corkage.errors import InvalidRequest, TooLarge

# This is longer than proxies keep an idle connection, so that they never reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 3700
# uvicorn stops reading past this, until the application takes the body.
_FAST_PATH_BYTES = 2**16
_MOST_HEAD_BYTES = 2**16
# TLS waits for the client to agree to a close, and an idle one is not listening.
_TLS_CLOSE_SECONDS = 3


class HttpServer:
    """Takes the place of `uvicorn.Server`, which would take over the process's signals and logging."""

    def __init__(
        self, app: ASGIApp, sockets: list[socket.socket], admission: Admission, *, plain: bool = False
    ) -> None:
        settings, self._sockets, self._admission, self._state = admission.settings, sockets, admission, ServerState()
        tls: dict[str, Any] = {
            "ssl_certfile": settings.tls_cert,
            "ssl_keyfile": settings.tls_key,
            "ssl_ca_certs": settings.tls_client_ca,
            "ssl_cert_reqs": ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
        }
        self._config = _Config(
            app,
            **({} if plain else tls),
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._config.load()
        # CORS, traces and the access log wrap the router in ASGI, and so turn the fast path off.
        self._fast_path = _FastPath(app, admission) if isinstance(app, Router) else None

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
        if self._fast_path:
            return _FastPathConnection(self._fast_path, self._config, self._state)
        return _Connection(self._admission, self._config, self._state)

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
    def __init__(self, admission: Admission, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._admission, self._slow_clients, self.access_log = admission, admission.slow_clients, False
        self._is_receiving = self._is_watched = self._closes_once_received = False
        self._received = self._head_bytes = self._body_pieces = self._unsent = 0
        self._answering: RequestResponseCycle | None = None

    # Opening and closing.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow = _Flow(self)
        self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self.scope)

    def _close_if_idle(self, last_seen: object) -> None:
        """The connection has one timer. uvicorn makes one for each request, and none before the first."""
        if self.scope is last_seen and (not self.cycle or self.cycle.response_complete):
            self.transport.close()
        else:
            self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self.scope)

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        self._slow_clients.forget(self._give_up_receiving)
        self._slow_clients.forget(self._check_sending)
        if (cycle := self._answering) and not cycle.response_complete:
            # uvicorn tells only the last request that it has read, which is another one if they were pipelined.
            cycle.disconnected = True
            cycle.message_event.set()
            if isinstance(task := cycle.scope.get(CANCEL_ON_DISCONNECT), asyncio.Task):
                task.cancel()
        super().connection_lost(exc)

    # Receiving.

    def data_received(self, data: bytes) -> None:
        scope, pieces, unread = self.scope, self._body_pieces, data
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
        self._head_bytes = self._head_bytes + len(data) if scope is self.scope and pieces == self._body_pieces else 0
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
        self._is_receiving, self._body_pieces = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        # Trailers go here, and not among the request's headers.
        self.headers = []
        # Closing with a body unread resets the connection, and the client never sees why it was refused.
        self._closes_once_received, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._body_pieces += 1
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_receiving = False
        if self._is_watched:
            self._is_watched = False
            self._slow_clients.forget(self._give_up_receiving)
        super().on_message_complete()
        if self._closes_once_received:
            self.shutdown()
        if self.flow.read_paused:
            # Only a connection that is read shows that its client has left.
            self.flow.resume_reading()

    def _give_up_receiving(self) -> None:
        is_past_head = self.cycle and self.cycle.scope is self.scope
        if self.flow.read_paused or (self.cycle and not is_past_head and not self.cycle.response_complete):
            # The wait is ours: an earlier request on the connection is still being answered.
            self._slow_clients.watch(self._give_up_receiving)
        else:
            self._refuse(self._slow_clients.refusal())

    def _refuse(self, error: Exception) -> None:
        cycle, response = self.cycle, error_response(self._admission.failure(error))
        # It must not land in or after another reply to the same request, nor pass for that of an earlier one.
        if not cycle or (not cycle.response_started if cycle.scope is self.scope else cycle.response_complete):
            self.transport.write(b"".join([self.head(response, keep_alive=False), *response.body]))
        if cycle:
            cycle.disconnected = True
        self.transport.close()

    # Answering.

    def head(self, response: HttpResponse, *, keep_alive: bool) -> bytes:
        """The start of a reply that does not go through uvicorn's cycle."""
        head = STATUS_LINE[response.status]
        for header in self.server_state.default_headers + response.framed_headers():
            head += b"%b: %b\r\n" % header
        return head + (b"\r\n" if keep_alive else b"connection: close\r\n\r\n")

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())
        elif (
            self._is_receiving and self.expect_100_continue and self.cycle.scope is self.scope and not self._body_pieces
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


class _FastPath:
    """Takes a small, ordinary inference request from its connection to its route and back without ASGI.

    The route and the router's checks are the same either way. docs/architecture.md says why it is kept.
    """

    def __init__(self, router: Router, admission: Admission) -> None:
        self.router, self.admission = router, admission
        self._unsent: list[tuple[_FastExchange, bytes]] = []

    def send_soon(self, exchange: "_FastExchange", reply: bytes) -> None:
        """A batch's replies are all encoded before any is written, since a system call empties the CPU's caches."""
        if not self._unsent:
            exchange.connection.loop.call_soon(self._flush)
        self._unsent.append((exchange, reply))

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        for exchange, reply in unsent:
            exchange.finish(reply)


class _FastExchange(HttpExchange):
    """A request on the fast path. It also stands in for uvicorn's cycle, with the attributes that a connection uses."""

    message_event = asyncio.Event()
    keep_alive = more_body = True
    response_started = response_complete = disconnected = False
    connection: "_FastPathConnection"
    scope: Any
    body: bytearray

    def cancel_on_disconnect(self) -> None:
        if self.disconnected:
            raise ClientDisconnect
        self.scope[CANCEL_ON_DISCONNECT] = self.connection.task

    async def read(self, limit: SizeLimit, align_at: int = 0) -> Body:
        body = bytes(self.body)
        self.body.clear()
        limit.check(len(body))
        self.memory.take(len(body))
        return body

    async def respond(self, response: HttpResponse) -> None:
        connection, pieces = self.connection, response.body
        head, self.response_started = connection.head(response, keep_alive=self.keep_alive), True
        if sum(map(len, pieces)) <= _FAST_PATH_BYTES:
            connection.fast_path.send_soon(self, b"".join([head, *pieces]))
            return
        for part in slices([head, *pieces]):
            if not self.disconnected:
                connection.transport.write(part)
                await connection.flow.drain()
        self.finish(b"")

    def finish(self, rest: bytes) -> None:
        if not (transport := self.connection.transport).is_closing():
            transport.write(rest)
            self.response_complete = True
            if not self.keep_alive:
                transport.close()
            self.connection.on_response_complete()


class _FastPathConnection(_Connection):
    """Whatever is unusual about a request sends it uvicorn's own way."""

    task: asyncio.Task[None]

    def __init__(self, fast_path: _FastPath, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(fast_path.admission, config, state)
        self.fast_path = fast_path
        self._match: Match | None = None

    def on_headers_complete(self) -> None:
        parser, headers, self._match = self.parser, dict(self.headers), None
        if (
            0 < content_length(headers) <= _FAST_PATH_BYTES
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and b"host" in headers
            and self.fast_path.router.answers_to(headers[b"host"])
            and b"origin" not in headers
            and len(headers) == len(self.headers)
            and not (parser.should_upgrade() or self.expect_100_continue or b"content-encoding" in headers)
            and not (self.server_state.lame_duck or self.flow.write_paused or b"?" in self.url)
            and (not self.cycle or self.cycle.response_complete)
        ):
            exchange = _FastExchange("POST", self.url, headers, self.fast_path.admission)
            if (match := self.fast_path.router.match(exchange.path)) and not match[0].is_streaming:
                exchange.connection, exchange.scope, exchange.body = self, self.scope, bytearray()
                self._match, self.cycle = match, exchange  # type: ignore[assignment]
                return
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._match:
            self._answering = self.cycle
            self.task = self.loop.create_task(self.fast_path.router.answer(self.cycle, self._match))  # type: ignore[arg-type]
