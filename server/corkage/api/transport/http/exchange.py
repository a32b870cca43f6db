"""One HTTP request and its reply, as a route sees them."""

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.api.transport.messages import WINDOW_BITS, Body, Pieces, SizeLimit, decompress, slices
from corkage.errors import InvalidRequest, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.tensors.sizes import aligned_buffer

Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    # nginx would otherwise hold the events back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]
# The application puts its task into the ASGI scope under this key to have it cancelled when the client leaves.
CANCEL_ON_DISCONNECT = "corkage.cancel_on_disconnect"


class HttpResponse(NamedTuple):
    status: int
    headers: Headers
    body: Pieces

    def framed_headers(self) -> Headers:
        if self.status == 204:
            return self.headers
        return [(b"content-length", b"%d" % sum(map(len, self.body))), *self.headers]


class HttpExchange(ABC):
    """Reads a request's body within its limits, and sends the reply. `memory` is held until the reply has been sent."""

    # No URL with a query takes the fast path.
    query = b""

    def __init__(self, method: str, raw_path: bytes, headers: dict[bytes, bytes], admission: Admission) -> None:
        # Paths are matched before they are decoded, so that a name may hold `%2F` followed by any word.
        self.method, self.path = method, raw_path.decode("latin-1").removesuffix("/") or "/"
        self.headers, self.admission, self.memory = headers, admission, ByteReservation(admission.budget)

    @abstractmethod
    async def read(self, limit: SizeLimit, align_at: int = 0) -> Body:
        """The body, decompressed. Where it has to be assembled, the byte at `align_at` is aligned."""

    @abstractmethod
    async def respond(self, response: HttpResponse) -> None: ...

    @abstractmethod
    def cancel_on_disconnect(self) -> None:
        """Has the current task cancelled if the client leaves."""


class AsgiExchange(HttpExchange):
    """The exchange of any request that does not take the fast path. Only this one can stream its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, admission: Admission) -> None:
        super().__init__(scope["method"], scope["raw_path"], dict(scope["headers"]), admission)
        self.scope, self.receive, self.send, self.query = scope, receive, send, scope["query_string"]

    def cancel_on_disconnect(self) -> None:
        self.scope[CANCEL_ON_DISCONNECT] = asyncio.current_task()

    async def read(self, limit: SizeLimit, align_at: int = 0) -> Body:
        limit.check(length := content_length(self.headers))
        # Only what has really come is held against others, so that a false length blocks nobody.
        self.memory.check(length)
        body: Body
        body, has_more = await self._next_chunk(limit, 0)
        if has_more:
            # Pages that nothing has been written to cost no memory, so a false length holds none.
            whole = aligned_buffer(length, align_at).data if length else bytearray()
            whole[: (filled := len(body))] = body
            while has_more:
                chunk, has_more = await self._next_chunk(limit, filled)
                whole[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
            body = whole
        coding = self.headers.get(b"content-encoding", b"identity").lower()
        if coding == b"identity":
            return body
        if coding not in WINDOW_BITS:
            actual = short_repr(coding.decode("latin-1"))
            raise InvalidRequest(f"Invalid Content-Encoding - Expected: gzip or deflate; Actual: {actual}")
        return await decompress(body, coding, limit, self.memory, align_at)

    async def _next_chunk(self, limit: SizeLimit, filled: int) -> tuple[bytes, bool]:
        message = await self.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        limit.check(filled + len(message["body"]))
        self.memory.take(len(message["body"]))
        return message["body"], message["more_body"]

    async def respond(self, response: HttpResponse) -> None:
        await self.start(response.status, response.framed_headers())
        await self.write(response.body)
        await self.end()

    async def start(self, status: int, headers: Headers) -> None:
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, pieces: Pieces) -> None:
        for part in slices(pieces):
            await self.send({"type": "http.response.body", "body": part, "more_body": True})

    async def end(self) -> None:
        await self.send({"type": "http.response.body"})


def content_length(headers: dict[bytes, bytes]) -> int:
    # The parser has checked it, but allows more leading zeros than `int` does.
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
