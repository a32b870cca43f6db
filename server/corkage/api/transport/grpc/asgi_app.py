"""The gRPC methods as an ASGI application, for an HTTP/2 server that sends trailers."""

import asyncio
import re
import string
from collections.abc import AsyncIterator
from contextlib import aclosing
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from corkage.api.transport.compression import SizeLimit
from corkage.api.transport.grpc.calls import Route, observed_call
from corkage.api.transport.grpc.frames import PREFIX, MessageReader
from corkage.api.transport.grpc.methods import Streaming
from corkage.api.transport.grpc.statuses import code_and_text
from corkage.api.transport.slow_clients import SlowClients
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, DeadlinePassed, InvalidRequest, UnknownMethod, short_repr
from corkage.telemetry.calls import are_observed

_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_END_OF_BODY = {"type": "http.response.body"}
_OK = {"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]}
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NEEDS_NO_ESCAPE = string.punctuation.replace("%", " ")


class GrpcApp:
    def __init__(self, routes: dict[str, Route], settings: ServerSettings) -> None:
        self._routes, self._access_log = routes, settings.access_log
        self._is_observed = are_observed(access_log=settings.access_log)
        self._limit = SizeLimit(settings.max_request_bytes, "(--max_request_bytes)")
        self._slow_clients, self._loop = SlowClients(settings.client_timeout_seconds), asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The server cancels this when the client leaves."""
        try:
            if not self._is_observed:
                await self._answer(scope, receive, send)
                return
            path, client = scope["path"], scope["client"][0]
            with observed_call(path, client, _metadata(scope), access_log=self._access_log) as call:
                call.status = await self._answer(scope, receive, send)
        except OSError:
            # ASGI's way of saying that the client has left.
            return

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> str:
        """Gives the name of the status."""
        headers, route = dict(scope["headers"]), self._routes.get(scope["path"])
        reader = MessageReader(receive, headers.get(b"grpc-encoding", b""), self._limit)
        call, deadline = _Call(asyncio.current_task(self._loop), self._slow_clients), None
        try:
            if not route:
                raise UnknownMethod(f"Unknown method {short_repr(scope['path'])}")
            if route.key:
                route.key.check(headers.get(b"authorization", b""))
            if timeout := headers.get(b"grpc-timeout"):
                deadline = self._loop.call_later(_seconds(timeout), call.interrupt, DeadlinePassed("Deadline Exceeded"))
            if route.streaming:
                await _stream(route.streaming, reader, scope, send, call)
                last: Message = _END_OF_BODY
            else:
                call.expect_progress()
                request = await call.read(reader)
                if request is None or not route.unary:
                    raise InvalidRequest("Invalid message - the call ended without one")
                last = {"type": "http.response.body", "body": _framed(await route.unary(request))}
            trailers, status = _OK, "OK"
        except (Exception, asyncio.CancelledError) as raised:
            if not (error := raised if isinstance(raised, Exception) else call.interruption):
                raise
            code, text = code_and_text(error)
            fields = [(b"grpc-status", b"%d" % code.value[0]), (b"grpc-message", _escaped(text))]
            last, trailers, status = _END_OF_BODY, {**_OK, "headers": fields}, code.name
            # It would keep the request in a reference cycle.
            del error
        finally:
            if deadline:
                deadline.cancel()
        if not call.has_replied:
            await send(_START)
        await send(last)
        await send(trailers)
        return status


class _Call:
    __slots__ = ("_slow_clients", "_task", "has_replied", "interruption")

    def __init__(self, task: "asyncio.Task[object] | None", slow_clients: SlowClients) -> None:
        assert task
        self._task, self._slow_clients, self.has_replied = task, slow_clients, False
        self.interruption: CorkageError | None = None

    def interrupt(self, reason: CorkageError) -> None:
        self.interruption = reason
        self._task.cancel()

    def expect_progress(self) -> None:
        self._slow_clients.watch(self._give_up)

    async def read(self, reader: MessageReader) -> bytes | memoryview | None:
        try:
            return await reader.next(self.expect_progress)
        finally:
            self._slow_clients.forget(self._give_up)

    def _give_up(self) -> None:
        self.interrupt(self._slow_clients.refusal())


async def _stream(method: Streaming, reader: MessageReader, scope: Scope, send: Send, call: _Call) -> None:
    async def requests() -> AsyncIterator[bytes | memoryview]:
        try:
            while (request := await call.read(reader)) is not None:
                yield request
        except CorkageError as error:
            # Nothing after a broken frame can be read, and the method may be reading in a task of its own.
            call.interrupt(error)
            await asyncio.Future()

    async with aclosing(method(requests(), _metadata(scope))) as replies:
        async for reply in replies:
            try:
                if not call.has_replied:
                    call.has_replied = True
                    await send(_START)
                await send({"type": "http.response.body", "body": _framed(reply), "more_body": True})
            except OSError:
                return


def _framed(pieces: list[bytes | memoryview]) -> bytes:
    return b"".join([PREFIX.pack(0, sum(map(len, pieces))), *pieces])


def _metadata(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def _seconds(timeout: bytes) -> float:
    if not (match := _TIMEOUT.fullmatch(timeout)):
        raise InvalidRequest(f"Invalid grpc-timeout - Expected: digits and a unit; Actual: {short_repr(timeout)}")
    return int(match[1]) * _SECONDS[match[2]]


def _escaped(text: str) -> bytes:
    return quote(text.strip(), _NEEDS_NO_ESCAPE).encode()
