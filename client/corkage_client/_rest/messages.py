"""HTTP/1.1 messages as bytes, on httptools. The general-purpose clients take twice as long as the server does."""

from collections.abc import Sequence
from typing import NamedTuple

import httptools
import numpy as np

from corkage_client._errors import ServerFailure, Unavailable

# A body of at least this size is read straight into its final buffer.
_LARGE_BYTES = 2**16


class RestRequest(NamedTuple):
    head: bytes
    body: Sequence[bytes | memoryview] = ()

    def pieces(self) -> Sequence[bytes | memoryview]:
        """The buffers to send. A small request is joined to fit one packet, and a large one is not copied."""
        is_small = sum(map(len, self.body)) < _LARGE_BYTES
        return [b"".join([self.head, *self.body])] if is_small else [self.head, *self.body]


class Response:
    """Parses one response from the bytes that are passed to `feed`."""

    def __init__(self) -> None:
        self.status, self.is_complete, self.keeps_alive = 0, False, False
        self.headers: dict[bytes, bytes] = {}
        self.body: bytearray | memoryview = bytearray()
        # For a large body, this is the unfilled part. After reading into it, call `filled` with the byte count.
        self.space: memoryview | None = None
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        if self.space is not None:
            self.space[: len(data)] = data[: len(self.space)]
            return self.filled(len(data))
        if not data:
            self.is_complete = bool(self.status) and not {b"content-length", b"transfer-encoding"} & self.headers.keys()
            return self.filled(0) if not self.is_complete else None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            raise ServerFailure("The answer is not HTTP/1.1. For the gRPC port, use grpc://") from None
        if (
            self.status
            and not self.is_complete
            and (size := int(self.headers.get(b"content-length", 0))) >= _LARGE_BYTES
        ):
            # Shift the buffer so that the first tensor, which follows the JSON, is aligned.
            shift = -int(self.headers.get(b"inference-header-content-length", 0)) % 16
            whole = np.empty(shift + size, np.uint8)[shift:].data
            whole[: len(self.body)] = self.body
            self.body, self.space = whole, whole[len(self.body) :]
        return None

    def filled(self, count: int) -> None:
        if not count or self.space is None:
            raise Unavailable("The server closed the connection before it had answered")
        self.space = self.space[count:]
        self.is_complete = not self.space

    def take_events(self) -> list[bytes]:
        """Removes and returns the complete server-sent events that have arrived."""
        *events, self.body = bytearray(self.body).split(b"\n\n")
        return list(map(bytes, events))

    def release(self) -> None:
        """Breaks the reference cycle with the parser, which would keep a large body until the next collection."""
        del self._parser

    # The methods below are httptools' callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status, self.keeps_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        assert isinstance(self.body, bytearray)
        self.body += chunk

    def on_message_complete(self) -> None:
        self.is_complete = self.status >= 200
