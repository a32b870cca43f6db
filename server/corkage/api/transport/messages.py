"""What every transport does with a message: limit its size, decompress it, and send it in slices."""

import asyncio
import zlib
from collections.abc import Iterable, Iterator

from corkage.errors import InvalidRequest, TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage.tensors.sizes import aligned_buffer

Body = bytes | bytearray | memoryview
# These make a message when joined, which a transport does only if it has to.
Pieces = list[bytes | memoryview]

WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_PIECE_BYTES = 2**20
# Real tensors rarely shrink by more. A body that does is measured before any of it is kept.
_PLAUSIBLE_RATIO = 16


class SizeLimit:
    """The most bytes that one message may have, with what to tell a client who sends more."""

    def __init__(self, size: int, advice: str) -> None:
        self.size, self._advice = size, advice

    def check(self, size: int) -> None:
        if size > self.size:
            raise TooLarge(
                f"Request too large - Expected: at most {self.size} bytes {self._advice}; Actual: {size} or more"
            )


async def decompress(
    body: Body, coding: bytes, limit: SizeLimit, memory: ByteReservation, align_at: int = 0
) -> memoryview:
    """The result takes the place of the compressed body in `memory`."""
    with memory.part() as scratch:
        size, kept = await asyncio.to_thread(_measure, body, coding, limit, scratch)
        memory.take(size)
        whole = await asyncio.to_thread(_assemble, _inflate(body, coding) if kept is None else kept, size, align_at)
    memory.add(-len(body))
    return whole


def slices(pieces: Pieces, size: int = _PIECE_BYTES) -> Iterator[bytes | memoryview]:
    """Small pieces are joined. Large ones are cut, so that none is copied whole and a reader's progress shows."""
    if sum(map(len, pieces)) < size:
        yield b"".join(pieces)
        return
    for piece in pieces:
        for start in range(0, len(piece), size):
            yield memoryview(piece)[start : start + size]


def _measure(body: Body, coding: bytes, limit: SizeLimit, memory: ByteReservation) -> tuple[int, list[bytes] | None]:
    """The size after decompression, and the pieces if they could be kept."""
    kept: list[bytes] | None = []
    size = 0
    for piece in _inflate(body, coding):
        size += len(piece)
        limit.check(size)
        if kept is not None and size <= _PLAUSIBLE_RATIO * len(body) + _PIECE_BYTES:
            memory.take(len(piece))
            kept.append(piece)
        else:
            kept = None
    return size, kept


def _assemble(pieces: Iterable[bytes], size: int, align_at: int) -> memoryview:
    whole, filled = aligned_buffer(size, align_at).data, 0
    for piece in pieces:
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
    return whole


def _inflate(body: Body, coding: bytes) -> Iterator[bytes]:
    inflater, view = zlib.decompressobj(WINDOW_BITS[coding]), memoryview(body)
    try:
        # It is fed in slices, since each call copies whatever input it leaves unread.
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
