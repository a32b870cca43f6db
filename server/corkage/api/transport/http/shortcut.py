"""Answers a small inference request straight from the connection. ASGI would add a third to its time."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from corkage.api.kserve.rest import InferPath, InferRoute, infer_target
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.http.bodies import Headers, content_length
from corkage.api.transport.http.protocol import Connection
from corkage.api.transport.http.replies import HttpResponse

# uvicorn stops reading past this, until the application takes the body.
_SMALL_BYTES = 2**16


class _Cycle:
    """As much of uvicorn's record of a request as its connection looks at."""

    __slots__ = ("body", "disconnected", "headers", "keep_alive", "more_body", "response_complete", "scope", "target")
    message_event, response_started = asyncio.Event(), False

    def __init__(self, scope: object, target: InferPath, headers: Headers) -> None:
        self.scope, self.target, self.headers, self.body = scope, target, headers, bytearray()
        self.keep_alive, self.response_complete, self.disconnected, self.more_body = True, False, False, True


class Shortcut:
    """What all connections share."""

    def __init__(self, route: InferRoute, key: ApiKey | None) -> None:
        self.route, self.key, self.most_bytes = route, key, min(_SMALL_BYTES, route.json_limit.size)
        self.unanswered = 0
        self._unsent: list[tuple[ShortcutConnection, _Cycle, HttpResponse]] = []

    def send(self, connection: "ShortcutConnection", cycle: _Cycle, reply: HttpResponse) -> None:
        """A batch's replies are all encoded before any is written, since a system call empties the CPU's caches."""
        self._unsent.append((connection, cycle, reply))
        if not self.unanswered:
            self._flush()
        elif len(self._unsent) == 1:
            connection.loop.call_soon(self._flush)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        for connection, cycle, reply in unsent:
            connection.write_reply(cycle, reply)


class ShortcutConnection(Connection):
    """Whatever is unusual goes the ordinary way, and so does a request that is going to be refused for its key."""

    def __init__(self, shared: Shortcut, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shared = shared

    def on_headers_complete(self) -> None:
        parser, headers = self.parser, dict(self.headers)
        if (
            b"?" not in self.url
            and (target := infer_target(self.url))
            and not target.is_streamed
            and 0 < content_length(headers) <= self._shared.most_bytes
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and not parser.should_upgrade()
            and parser.get_http_version() == "1.1"
            and not (self.expect_100_continue or self.server_state.lame_duck or self.flow.write_paused)
            and b"content-encoding" not in headers
            and (not self.cycle or self.cycle.response_complete)
            and (not self._shared.key or self._shared.key.accepts(headers.get(b"authorization", b"")))
        ):
            self.cycle = cast(RequestResponseCycle, _Cycle(self.scope, target, headers))
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if isinstance(cycle := cast(object, self.cycle), _Cycle) and cycle.scope is self.scope:
            self._inference = self.loop.create_task(self._answer(cycle))

    async def _answer(self, cycle: _Cycle) -> None:
        shared = self._shared
        shared.unanswered += 1
        try:
            reply = await shared.route.answer_small(cycle.target, cycle.headers, bytes(cycle.body))
        finally:
            shared.unanswered -= 1
        shared.send(self, cycle, reply)

    def write_reply(self, cycle: _Cycle, reply: HttpResponse) -> None:
        if self.transport.is_closing():
            return
        status, headers, pieces = reply
        head = b"%bcontent-length: %d\r\n" % (STATUS_LINE[status], sum(map(len, pieces)))
        for header in headers:
            head += b"%b: %b\r\n" % header
        self.transport.writelines([head + (b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n"), *pieces])
        cycle.response_complete = True
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()
