"""Reads request bodies within their limits, and compresses replies."""

import asyncio
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from corkage.errors import InvalidRequest, TooLarge, brief
from corkage.servables.in_flight import IN_FLIGHT, Holding
from corkage.tensors.sizes import aligned_buffer

Body = bytes | bytearray | memoryview
Headers = Mapping[bytes, bytes]

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_PIECE_BYTES = 2**20
# Real tensors rarely shrink by more. A body that does is measured before any of it is kept.
_PLAUSIBLE_RATIO = 16


class Limit:
    def __init__(self, size: int, advice: str) -> None:
        self.size, self._advice = size, advice

    def check(self, size: int) -> None:
        if size > self.size:
            raise TooLarge(
                f"Request too large - Expected: at most {self.size} bytes {self._advice}; Actual: {size} or more"
            )


async def read_body(receive: Receive, headers: Headers, limit: Limit, holding: Holding, align_at: int = 0) -> Body:
    """The body, decompressed. Where it has to be assembled, the byte at `align_at` is aligned."""
    length = int(headers.get(b"content-length", 0))
    limit.check(length)
    # Only what has really come is held against others, so that a false length blocks nobody.
    IN_FLIGHT.check(length)
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    body: Body = message["body"]
    if message["more_body"]:
        # Pages that nothing has been written to cost no memory, so a false length holds none.
        whole: bytearray | memoryview = aligned_buffer(length, align_at).data if length else bytearray()
        filled = 0
        while True:
            chunk = message["body"]
            limit.check(filled + len(chunk))
            holding.take(len(chunk))
            whole[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            if not message["more_body"]:
                break
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
        body = whole
    elif not length:
        limit.check(len(body))
    coding = headers.get(b"content-encoding", b"identity").lower()
    if coding != b"identity":
        size, kept = await asyncio.to_thread(_measure, body, coding, limit)
        holding.take(size)
        body = await asyncio.to_thread(_assemble, _inflate(body, coding) if kept is None else kept, size, align_at)
    return body


def _measure(body: Body, coding: bytes, limit: Limit) -> tuple[int, list[bytes] | None]:
    """The size after decompression, and the pieces if they could be kept."""
    if coding not in _WINDOW_BITS:
        actual = brief(coding.decode("latin-1"))
        raise InvalidRequest(f"Invalid Content-Encoding - Expected: gzip or deflate; Actual: {actual}")
    kept: list[bytes] | None = []
    size = 0
    for piece in _inflate(body, coding):
        size += len(piece)
        limit.check(size)
        if kept is not None and size <= _PLAUSIBLE_RATIO * len(body) + _PIECE_BYTES:
            kept.append(piece)
        else:
            kept = None
    return size, kept


def _assemble(pieces: Iterable[bytes], size: int, align_at: int) -> Body:
    whole, filled = aligned_buffer(size, align_at).data, 0
    for piece in pieces:
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
    return whole


def _inflate(body: Body, coding: bytes) -> Iterator[bytes]:
    inflater, view = zlib.decompressobj(_WINDOW_BITS[coding]), memoryview(body)
    try:
        # Fed in slices, since each call copies whatever input it leaves unread.
        for start in range(0, len(view), 2**16):
            unread: Body = view[start : start + 2**16]
            while unread and not inflater.unused_data:
                yield inflater.decompress(unread, _PIECE_BYTES)
                unread = inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise InvalidRequest(f"Invalid {coding.decode()} body - {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequest(f"Invalid {coding.decode()} body - it is cut off, or other bytes follow it")


@lru_cache(maxsize=64)
def wanted_coding(accepted: bytes) -> bytes | None:
    """The coding that a client has really asked for.

    HTTP libraries offer a list of codings by default, and compressing tensors takes far longer than sending them on a
    local network. So a reply is compressed only if one coding is named alone, or if `identity` is ruled out.
    """
    offers = [offer.partition(b";") for offer in accepted.lower().replace(b" ", b"").split(b",")]
    refused = {name for name, _, weight in offers if weight.rstrip(b"0.") == b"q="}
    names = [name for name, *_ in offers if name not in refused]
    if len(names) == 1 or refused & {b"identity", b"*"}:
        return next((name for name in names if name in _WINDOW_BITS), None)
    return None


def compress(pieces: list[bytes | memoryview], coding: bytes) -> bytes:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[coding])
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])
