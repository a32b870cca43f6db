"""The gRPC methods as an ASGI application, for an HTTP/2 server that sends trailers."""

import asyncio
import string
from functools import partial
from typing import Any, NoReturn
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc.deadlines import Deadlines
from corkage.api.transport.grpc.frames import PREFIX, MessageReader
from corkage.api.transport.grpc.methods import GrpcExchange, Method
from corkage.api.transport.grpc.reply_buffer import SLICE_BYTES, ReplyBuffer
from corkage.api.transport.grpc.statuses import grpc_status
from corkage.api.transport.messages import Body, Pieces, slices
from corkage.errors import CorkageError, DeadlinePassed, UnknownMethod, short_repr
from corkage.runtime.byte_budget import ByteReservation

_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_OK: dict[str, Any] = {"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]}
_NEEDS_NO_ESCAPE = string.punctuation.replace("%", " ")


class GrpcApp:
    """Gives each HTTP/2 request to its method."""

    def __init__(self, methods: dict[str, Method], admission: Admission) -> None:
        self._methods, self.admission, self.loop = methods, admission, asyncio.get_running_loop()
        self.deadlines = Deadlines()
        # Only a connection that has a stream has an entry here, under its client's address and port.
        self.reply_buffers: dict[tuple[str, int], ReplyBuffer] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The server cancels this when the client leaves."""
        method, observer = self._methods.get(scope["path"]) or _unknown(scope["path"]), self.admission.observer
        exchange = _AsgiCall(method, self, scope, receive, send)
        if observer:
            exchange.record = observer.begin(scope["client"][0], "gRPC", scope["path"], exchange.headers)
        try:
            await (exchange.answer_stream() if method.is_streaming else exchange.answer())
        except OSError:
            # This is ASGI's way of saying that the client has left.
            pass
        finally:
            exchange.memory.close()
            if observer and exchange.record:
                observer.end(exchange.record)


class _AsgiCall(GrpcExchange):
    _has_started = False
    _interruption: CorkageError | None = None

    def __init__(self, method: Method, app: GrpcApp, scope: Scope, receive: Receive, send: Send) -> None:
        GrpcExchange.__init__(self, method, app.admission, app.loop)
        self.headers, self._send, self._scope, self._app = dict(scope["headers"]), send, scope, app
        self._buffers = app.reply_buffers
        self._reader = MessageReader(receive, self.headers.get(b"grpc-encoding", b""), self.limit)

    async def answer_stream(self) -> None:
        client = self._scope["client"]
        buffer = self._buffers[client] = self._buffers.get(client) or ReplyBuffer(client[0])
        buffer.streams[self._reset] = 0
        try:
            await self.answer()
        finally:
            buffer.streams.pop(self._reset, None)
            if not buffer.streams and self._buffers.get(client) is buffer:
                del self._buffers[client]

    async def answer(self) -> None:
        """Runs the method and ends the call."""
        timeout, reply, ending, status = self.headers.get(b"grpc-timeout"), None, _OK, "OK"
        try:
            if timeout:
                self._app.deadlines.watch(self._scope["client"], self._pass_deadline, timeout)
            reply = await self.run()
        except (Exception, asyncio.CancelledError) as raised:
            if not (error := raised if isinstance(raised, Exception) else self._interruption):
                self._app.deadlines.note_reset(self._scope["client"], self._pass_deadline)
                raise
            code, text, more = grpc_status(self.admission.failure(error))
            trailers = [(b"grpc-status", b"%d" % code), (b"grpc-message", _escaped(text))]
            trailers += [(name.encode(), value.encode()) for name, value in more]
            ending, status = _OK | {"headers": trailers}, code.name
            # The error's traceback would keep the request in a reference cycle.
            del error
        finally:
            if timeout:
                self._app.deadlines.forget(self._scope["client"], self._pass_deadline)
        if reply or self._has_started:
            await self._send_message(reply, is_last=True)
            await self._send(ending)
        else:
            # This is gRPC's Trailers-Only form. Clients retry no call that has had headers before its status.
            await self._send(_START | {"headers": _HEADERS + ending["headers"], "trailers": False})
            await self._send({"type": "http.response.body"})
        if self.record:
            self.record.status = status

    async def read(self, memory: ByteReservation) -> Body | None:
        # A stream may be idle for as long as it likes between messages.
        if not self.method.is_streaming:
            self._expect_progress()
        try:
            return await self._reader.next(memory, self._expect_progress)
        finally:
            self.admission.slow_clients.forget(self._give_up)

    async def write(self, pieces: Pieces) -> None:
        try:
            await self._send_message(pieces, is_last=False)
        except OSError:
            await self._abandon()

    async def _send_message(self, pieces: Pieces | None, *, is_last: bool) -> None:
        if not self._has_started:
            self._has_started = True
            await self._send(_START)
        left = sum(map(len, pieces)) if pieces else 0
        framed, left = ([PREFIX.pack(0, left), *pieces], left + PREFIX.size) if pieces else ([], 0)
        buffer = self._buffers.get(self._scope["client"]) if self._buffers else None
        for part in [b"".join(framed)] if left <= SLICE_BYTES else slices(framed, SLICE_BYTES if buffer else 2**20):
            left -= len(part)
            event = {"type": "http.response.body", "body": bytes(part), "more_body": left > 0 or not is_last}
            if buffer:
                await buffer.watch(
                    partial(self._send, event), self._reset if self.method.is_streaming else None, len(part)
                )
            else:
                await self._send(event)

    def _interrupt(self, reason: CorkageError | None) -> None:
        assert self._task
        self._interruption = reason
        self._task.cancel()

    def _reset(self) -> None:
        """A status could not get past the stream's own unread replies, so the call ends without one."""
        self._interrupt(None)

    def _pass_deadline(self) -> None:
        self._interrupt(DeadlinePassed("Deadline Exceeded"))

    def _expect_progress(self) -> None:
        self.admission.slow_clients.watch(self._give_up)

    def _give_up(self) -> None:
        self._interrupt(self.admission.slow_clients.refusal())


def _unknown(path: str) -> Method:
    async def refuse(_: GrpcExchange) -> NoReturn:
        raise UnknownMethod(f"Unknown method {short_repr(path)}")

    return Method(refuse, needs_key=False)


def _escaped(text: str) -> bytes:
    return quote(text.strip(), _NEEDS_NO_ESCAPE).encode()
