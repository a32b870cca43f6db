"""gRPC's framing: each message follows a flag that says whether it is compressed, and its length."""

import struct
from collections.abc import Callable

from starlette.types import Receive

from corkage.api.transport.messages import WINDOW_BITS, SizeLimit, decompress
from corkage.api.transport.slow_clients import PROGRESS_BYTES
from corkage.errors import InvalidRequest, UnknownEncoding, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.tensors.sizes import aligned_buffer

PREFIX = struct.Struct(">BI")


class MessageReader:
    """The messages in a request's body."""

    __slots__ = ("_coding", "_has_more", "_limit", "_receive", "_unread")

    def __init__(self, receive: Receive, coding: bytes, limit: SizeLimit) -> None:
        self._receive, self._coding, self._limit = receive, coding, limit
        self._unread: bytes | memoryview = b""
        self._has_more = True

    async def next(self, memory: ByteReservation, on_progress: Callable[[], None]) -> bytes | memoryview | None:
        """Gives None at the end of the body. `on_progress` is called as a message comes in pieces."""
        while len(self._unread) < PREFIX.size:
            if not self._has_more and not self._unread:
                return None
            chunk = await self._read()
            self._unread = bytes(self._unread) + chunk if self._unread else chunk
        flag, size = PREFIX.unpack_from(self._unread)
        self._limit.check(size)
        end = PREFIX.size + size
        if flag and (flag > 1 or self._coding not in WINDOW_BITS):
            actual = f"flag {flag} with grpc-encoding {short_repr(self._coding.decode('latin-1'))}"
            kind = InvalidRequest if flag > 1 or self._coding in (b"", b"identity") else UnknownEncoding
            raise kind(f"Invalid message compression - Expected: gzip, deflate or none; Actual: {actual}")
        view = memoryview(self._unread)
        message, self._unread = view[PREFIX.size : end], view[end:]
        if len(message) < size:
            message = await self._assemble(message, size, memory, on_progress)
        else:
            memory.add(size)
        return await decompress(message, self._coding, self._limit, memory) if flag else message

    async def _assemble(
        self, start: memoryview, size: int, memory: ByteReservation, on_progress: Callable[[], None]
    ) -> memoryview:
        memory.check(size)
        # The tensors are a message's last bytes, so aligning its end spares them a copy.
        whole, filled, reported, piece = aligned_buffer(size, size).data, 0, -PROGRESS_BYTES, start
        while True:
            memory.take(len(piece))
            whole[filled : filled + len(piece)] = piece
            filled += len(piece)
            if filled == size:
                return whole
            if filled - reported >= PROGRESS_BYTES:
                reported = filled
                on_progress()
            chunk = memoryview(await self._read())
            piece, self._unread = chunk[: size - filled], chunk[size - filled :]

    async def _read(self) -> bytes:
        if not self._has_more:
            raise InvalidRequest("Invalid message - the call ended in the middle of one")
        event = await self._receive()
        self._has_more = event.get("more_body", False)
        chunk: bytes = event.get("body", b"")
        return chunk
