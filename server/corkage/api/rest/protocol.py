"""uvicorn's HTTP/1.1 connection, which also gives up on slow clients and cancels the inferences of those that leave."""

import asyncio
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from corkage.api.rest.statuses import error_body, status_and_text
from corkage.api.slow_clients import PROGRESS_BYTES, SlowClients

_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n"
_INFERENCE_ENDINGS = ("/infer", "/infer_stream", ":predict")


class Connection(HttpToolsProtocol):
    def __init__(self, slow_clients: SlowClients, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._slow_clients = slow_clients
        self._is_receiving = self._is_watched = False
        self._received = self._unsent = 0
        self._inference: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self.scope)

    def _close_if_idle(self, last_seen: object) -> None:
        """One timer for the connection. uvicorn makes one for each request, and none before the first."""
        if self.scope is last_seen and (not self.cycle or self.cycle.response_complete):
            self.transport.close()
        else:
            self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, self.scope)

    def on_response_complete(self) -> None:
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        self._slow_clients.forget(self._give_up_receiving)
        self._slow_clients.forget(self._check_sending)
        if self._inference:
            self._inference.cancel()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        # Other calls, such as a reload, run to their end.
        if not cycle.scope["path"].rstrip("/").endswith(_INFERENCE_ENDINGS):
            super()._start_asgi_task(cycle, app)
            return

        async def until_client_leaves(*arguments: Any) -> None:
            self._inference = asyncio.current_task()
            with suppress(asyncio.CancelledError):
                if not self.transport.is_closing():
                    return await app(*arguments)  # type: ignore[no-any-return]
            cycle.disconnected = True
            return None

        super()._start_asgi_task(cycle, until_client_leaves)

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
