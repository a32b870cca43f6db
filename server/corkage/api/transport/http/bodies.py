"""Reads request bodies within their limits, and compresses replies."""

import zlib
from collections.abc import Mapping
from functools import lru_cache

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from corkage.api.transport.compression import WINDOW_BITS, Body, SizeLimit, decompress
from corkage.config.server_settings import ServerSettings
from corkage.errors import InvalidRequest, short_repr
from corkage.runtime.byte_budget import IN_FLIGHT, ByteReservation
from corkage.tensors.sizes import aligned_buffer

Headers = Mapping[bytes, bytes]


def content_length(headers: Headers) -> int:
    # The parser has checked it, but allows more leading zeros than `int` does.
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)


def json_limit(settings: ServerSettings) -> SizeLimit:
    if settings.max_request_bytes <= settings.max_json_bytes:
        return SizeLimit(settings.max_request_bytes, "(--max_request_bytes)")
    return SizeLimit(settings.max_json_bytes, "of JSON (--max_json_bytes); send large tensors as binary data")


async def read_body(
    receive: Receive, headers: Headers, limit: SizeLimit, holding: ByteReservation, align_at: int = 0
) -> Body:
    """The body, decompressed. Where it has to be assembled, the byte at `align_at` is aligned."""
    length = content_length(headers)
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
    if coding == b"identity":
        return body
    if coding not in WINDOW_BITS:
        actual = short_repr(coding.decode("latin-1"))
        raise InvalidRequest(f"Invalid Content-Encoding - Expected: gzip or deflate; Actual: {actual}")
    return await decompress(body, coding, limit, holding, align_at)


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
        return next((name for name in names if name in WINDOW_BITS), None)
    return None


def compress(pieces: list[bytes | memoryview], coding: bytes) -> bytes:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[coding])
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])
