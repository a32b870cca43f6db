"""Decides whether to compress a reply, and does so.

Compressing tensors usually takes far longer than sending them on a local network, and most HTTP libraries offer
codings without being told to. So a reply is compressed only where the client has really asked, or where it pays.
"""

import asyncio
import re
import zlib
from functools import lru_cache

from corkage.api.transport.http.exchange import HttpExchange, HttpResponse
from corkage.api.transport.messages import WINDOW_BITS, Pieces

# These are the libraries of tritonclient's three HTTP clients. None of them names gzip alone unless it is told to.
_ASKS_ON_PURPOSE = re.compile(rb"gevent-http-client|aiohttp|curl")
_LEAST_BYTES_THAT_PAY = 2**16
# Data that shrinks this much, such as a mask, is also quick to compress. Floats never do, in JSON or as binary data.
_LEAST_RATIO_THAT_PAYS = 8
_SAMPLES, _SAMPLE_BYTES = 8, 512


def reply_coding(request_headers: dict[bytes, bytes], body: Pieces) -> bytes | None:
    """The coding in which a body should go to a client that has sent Accept-Encoding, if any."""
    coding = _named_coding(request_headers[b"accept-encoding"][:1024])
    return None if not coding or (_may_be_unasked(request_headers) and not _pays(body)) else coding


async def respond_compressed(exchange: HttpExchange, response: HttpResponse, coding: bytes) -> None:
    """The caller has charged the body, which stays in memory until the reply has been sent."""
    body = await asyncio.to_thread(_compress, response.body, coding)
    await exchange.respond(HttpResponse(response.status, [*response.headers, (b"content-encoding", coding)], [body]))


# Nearly every client sends the header, and always the same.
@lru_cache(maxsize=64)
def _named_coding(accepted: bytes) -> bytes | None:
    """The coding that is named alone, or the first that is known if `identity` is ruled out."""
    offers = [offer.partition(b";") for offer in accepted.lower().replace(b" ", b"").split(b",")]
    refused = {name for name, _, weight in offers if weight.rstrip(b"0.") == b"q="}
    names = [name for name, *_ in offers if name not in refused]
    if len(names) == 1 or refused & {b"identity", b"*"}:
        return next((name for name in names if name in WINDOW_BITS), None)
    return None


def _may_be_unasked(headers: dict[bytes, bytes]) -> bool:
    """Go and OkHttp add exactly this to every request, under any User-Agent, but never compress a body unasked."""
    return (
        headers[b"accept-encoding"] == b"gzip"
        and headers.get(b"content-encoding", b"identity") == b"identity"
        and not _ASKS_ON_PURPOSE.search(headers.get(b"user-agent", b""))
    )


def _pays(pieces: Pieces) -> bool:
    """Judges by samples that are spread evenly over the reply, so that the cost does not grow with it."""
    if (size := sum(map(len, pieces))) < _LEAST_BYTES_THAT_PAY:
        return False
    samples, step = [], size // _SAMPLES
    start = step // 2
    for piece in pieces:
        while start < len(piece):
            samples.append(piece[start : start + _SAMPLE_BYTES])
            start += step
        start -= len(piece)
    return len(_compress(samples, b"deflate")) * _LEAST_RATIO_THAT_PAYS <= sum(map(len, samples))


def _compress(pieces: Pieces, coding: bytes) -> bytes:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[coding])
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])
