"""uvicorn's HTTP/1.1 connection, with a limit on slow clients and one write for a small reply."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from corkage.api.rest.statuses import error_body, status_and_text
from corkage.api.slow_clients import PROGRESS_BYTES, SlowClients

# Such a reply always has its body at hand. No body ends like this: it is JSON, or passed on as a memoryview.
_INFERENCE_HEAD_END = b"content-type: application/json\r\n\r\n"
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"


class _HoldingTransport:
    """Holds a reply's head until its body follows. A write is a system call and a packet, and uvicorn makes two."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        # Called for every request, so worth sparing the detour below.
        self.is_closing = transport.is_closing

    def write(self, data: bytes | memoryview) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif type(data) is bytes and data.startswith(b"HTTP/1.1 200 ") and data.endswith(_INFERENCE_HEAD_END):
            self._head = data
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    def __init__(self, slow_clients: SlowClients, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._slow_clients = slow_clients
        self._is_receiving = self._is_watched = False
        self._received = self._unsent = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _HoldingTransport(transport)))
        # A proxy may open a connection long before it needs it, so this gets the time of an idle one.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        self._slow_clients.forget(self._give_up_receiving)
        self._slow_clients.forget(self._check_sending)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Most requests are whole within one read, and are never watched.
        if self._is_receiving:
            self._received += len(data)
            if self._received >= PROGRESS_BYTES or not self._is_watched:
                self._received, self._is_watched = 0, True
                self._slow_clients.watch(self._give_up_receiving)

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_receiving = False
        if self._is_watched:
            self._is_watched = False
            self._slow_clients.forget(self._give_up_receiving)
        super().on_message_complete()

    def _give_up_receiving(self) -> None:
        is_past_head = self.cycle and self.cycle.scope is self.scope
        if self.flow.read_paused or (self.cycle and not is_past_head and not self.cycle.response_complete):
            # The wait is ours: an earlier request on the connection is still being answered.
            self._slow_clients.watch(self._give_up_receiving)
            return
        body = error_body(status_and_text(self._slow_clients.refusal())[1])
        if not (is_past_head and self.cycle.response_started):
            self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (_TIMED_OUT, len(body), body))
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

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
