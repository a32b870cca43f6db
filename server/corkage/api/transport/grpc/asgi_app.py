"""The gRPC methods as an ASGI application, for an HTTP/2 server that sends trailers."""

import asyncio
import re
import string
from typing import NoReturn
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc.frames import PREFIX, MessageReader
from corkage.api.transport.grpc.methods import GrpcExchange, Method
from corkage.api.transport.grpc.statuses import grpc_status
from corkage.api.transport.messages import Body, Pieces, slices
from corkage.errors import CorkageError, DeadlinePassed, InvalidRequest, UnknownMethod, short_repr
from corkage.runtime.byte_budget import ByteReservation

_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_OK = [(b"grpc-status", b"0")]
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NEEDS_NO_ESCAPE = string.punctuation.replace("%", " ")


class GrpcApp:
    """Gives each HTTP/2 request to its method."""

    def __init__(self, methods: dict[str, Method], admission: Admission) -> None:
        self._methods, self._admission, self._loop = methods, admission, asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The server cancels this when the client leaves."""
        method, observer = self._methods.get(scope["path"]) or _unknown(scope["path"]), self._admission.observer
        exchange = _AsgiCall(method, self._admission, self._loop, scope, receive, send)
        if observer:
            exchange.record = observer.begin(scope["client"][0], "gRPC", scope["path"], exchange.headers)
        try:
            await exchange.answer()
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

    def __init__(
        self,
        method: Method,
        admission: Admission,
        loop: asyncio.AbstractEventLoop,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        super().__init__(method, admission, loop)
        self.headers, self._send = dict(scope["headers"]), send
        self._reader = MessageReader(receive, self.headers.get(b"grpc-encoding", b""), self.limit)

    async def answer(self) -> None:
        """Runs the method and ends the call."""
        deadline, reply, trailers, status = None, None, _OK, "OK"
        try:
            if timeout := self.headers.get(b"grpc-timeout"):
                passed = DeadlinePassed("Deadline Exceeded")
                deadline = self._loop.call_later(_seconds(timeout), self._interrupt, passed)
            reply = await self.run()
        except (Exception, asyncio.CancelledError) as raised:
            if not (error := raised if isinstance(raised, Exception) else self._interruption):
                raise
            code, text, more = grpc_status(self.admission.failure(error))
            trailers = [(b"grpc-status", b"%d" % code.value[0]), (b"grpc-message", _escaped(text))]
            trailers, status = trailers + [(name.encode(), value.encode()) for name, value in more], code.name
            # The error's traceback would keep the request in a reference cycle.
            del error
        finally:
            if deadline:
                deadline.cancel()
        if reply or self._has_started:
            await self._send_body(_framed(reply) if reply else [b""], is_last=True)
            await self._send({"type": "http.response.trailers", "headers": trailers})
        else:
            # This is gRPC's Trailers-Only form. Clients retry no call that has had headers before its status.
            await self._send(_START | {"headers": _HEADERS + trailers, "trailers": False})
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
            await self._send_body(_framed(pieces), is_last=False)
        except OSError:
            await self._abandon()

    async def _send_body(self, pieces: Pieces, *, is_last: bool) -> None:
        if not self._has_started:
            self._has_started = True
            await self._send(_START)
        left = sum(map(len, pieces))
        for part in slices(pieces):
            left -= len(part)
            await self._send({"type": "http.response.body", "body": bytes(part), "more_body": left > 0 or not is_last})

    def _interrupt(self, reason: CorkageError) -> None:
        assert self._task
        self._interruption = reason
        self._task.cancel()

    def _expect_progress(self) -> None:
        self.admission.slow_clients.watch(self._give_up)

    def _give_up(self) -> None:
        self._interrupt(self.admission.slow_clients.refusal())


def _unknown(path: str) -> Method:
    async def refuse(_: GrpcExchange) -> NoReturn:
        raise UnknownMethod(f"Unknown method {short_repr(path)}")

    return Method(refuse, needs_key=False)


def _framed(pieces: Pieces) -> Pieces:
    return [PREFIX.pack(0, sum(map(len, pieces))), *pieces]


def _seconds(timeout: bytes) -> float:
    if not (match := _TIMEOUT.fullmatch(timeout)):
        raise InvalidRequest(f"Invalid grpc-timeout - Expected: digits and a unit; Actual: {short_repr(timeout)}")
    return int(match[1]) * _SECONDS[match[2]]


def _escaped(text: str) -> bytes:
    return quote(text.strip(), _NEEDS_NO_ESCAPE).encode()
