"""uvicorn's HTTP/1.1 connection, with bounds on what a client can make it hold, and mended where clients trip it."""

import asyncio
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from corkage.api.transport.http.statuses import error_body, status_and_text
from corkage.api.transport.slow_clients import PROGRESS_BYTES, SlowClients

_INFERENCE_ENDINGS = ("/infer", "/infer_stream", ":predict")
_MOST_HEAD_BYTES = 2**16
# TLS waits for the client to agree to a close, and an idle one is not listening.
_TLS_CLOSE_SECONDS = 3


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait. uvicorn would take in more after each reply."""

    def __init__(self, connection: HttpToolsProtocol) -> None:
        super().__init__(connection.transport)
        self._pipeline = connection.pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    def __init__(self, slow_clients: SlowClients, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._slow_clients = slow_clients
        self._is_receiving = self._is_watched = self._closes_once_received = False
        self._received = self._head_bytes = self._body_pieces = self._unsent = 0
        self._inference: asyncio.Task[None] | None = None

    # Opening and closing.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow = _Flow(self)
        self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self.scope)

    def _close_if_idle(self, last_seen: object) -> None:
        """One timer for the connection. uvicorn makes one for each request, and none before the first."""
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
        if self._inference:
            self._inference.cancel()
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
                    return self._refuse(400, "Unsupported method - CONNECT")
                unread = self._without_upgrade() + unread[upgrade.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(400, "Invalid HTTP request")
        # Most requests are whole within one read, and are never watched.
        if not self._is_receiving:
            return None
        self._head_bytes = self._head_bytes + len(data) if scope is self.scope and pieces == self._body_pieces else 0
        if self._head_bytes > _MOST_HEAD_BYTES:
            return self._refuse(431, f"Request too large - Expected: at most {_MOST_HEAD_BYTES} bytes of headers")
        self._received += len(data)
        if self._received >= PROGRESS_BYTES or not self._is_watched:
            self._received, self._is_watched = 0, True
            self._slow_clients.watch(self._give_up_receiving)
        return None

    def _without_upgrade(self) -> bytes:
        """The head again, for a new parser. Java's client and `curl --http2` offer h2c, and would lose their body."""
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
            self._refuse(*status_and_text(self._slow_clients.refusal()))

    def _refuse(self, status: int, text: str) -> None:
        cycle, body = self.cycle, error_body(text)
        # It must not land in or after another reply to the same request, nor pass for that of an earlier one.
        if not cycle or (not cycle.response_started if cycle.scope is self.scope else cycle.response_complete):
            headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n" % len(body)
            self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[status], headers, body))
        if cycle:
            cycle.disconnected = True
        self.transport.close()

    # Answering.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        async def until_client_leaves(*arguments: Any) -> None:
            self._inference = asyncio.current_task()
            with suppress(asyncio.CancelledError):
                if not self.transport.is_closing():
                    await app(*arguments)
                    return
            cycle.disconnected = True

        # Other calls, such as a reload, run to their end.
        is_inference = cycle.scope["path"].rstrip("/").endswith(_INFERENCE_ENDINGS)
        super()._start_asgi_task(cycle, until_client_leaves if is_inference else app)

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
