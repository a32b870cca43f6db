"""One HTTP request and its reply, as a route sees them."""

import zlib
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
_JOINED_BYTES = 2**16


class HttpResponse(NamedTuple):
    status: int
    headers: Headers
    body: Pieces


class HttpExchange:
    """Reads a request's body within its limits, and sends the reply. `memory` is held until the reply has been sent."""

    __slots__ = ("_receive", "admission", "headers", "memory", "send")

    def __init__(self, scope: Scope, receive: Receive, send: Send, admission: Admission) -> None:
        self._receive, self.send, self.admission = receive, send, admission
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.memory = ByteReservation(admission.resources.budget)

    async def read(self, limit: SizeLimit, align_at: int = 0) -> Body:
        """The body, decompressed. Where it has to be assembled, the byte at `align_at` is aligned."""
        # The parser has checked the length, but allows more leading zeros than `int` does.
        length = int(self.headers.get(b"content-length", b"").lstrip(b"0") or 0)
        limit.check(length)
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
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        limit.check(filled + len(message["body"]))
        self.memory.take(len(message["body"]))
        return message["body"], message["more_body"]

    async def respond(self, response: HttpResponse) -> None:
        length = sum(map(len, response.body))
        await self.start(response.status, [(b"content-length", b"%d" % length), *response.headers])
        if length < _JOINED_BYTES:
            await self.send({"type": "http.response.body", "body": b"".join(response.body)})
        else:
            await self.write(response.body)
            await self.end()

    async def start(self, status: int, headers: Headers) -> None:
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, pieces: Pieces) -> None:
        for part in slices(pieces):
            await self.send({"type": "http.response.body", "body": part, "more_body": True})

    async def end(self) -> None:
        await self.send({"type": "http.response.body"})

    def wanted_coding(self) -> bytes | None:
        """The compression that the client has really asked for.

        HTTP libraries offer a list of codings by default, and compressing tensors takes far longer than sending them
        on a local network. So a reply is compressed only if one coding is named alone, or if `identity` is ruled out.
        """
        if not (accepted := self.headers.get(b"accept-encoding")):
            return None
        offers = [offer.partition(b";") for offer in accepted[:1024].lower().replace(b" ", b"").split(b",")]
        refused = {name for name, _, weight in offers if weight.rstrip(b"0.") == b"q="}
        names = [name for name, *_ in offers if name not in refused]
        if len(names) == 1 or refused & {b"identity", b"*"}:
            return next((name for name in names if name in WINDOW_BITS), None)
        return None


def compress(pieces: Pieces, coding: bytes) -> bytes:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[coding])
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])
