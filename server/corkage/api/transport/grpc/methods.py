"""What a gRPC method is to any transport: bytes in and bytes out, or a domain error."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from corkage.errors import InvalidRequest

Metadata = Mapping[str, str | bytes]
Received = bytes | memoryview
# They make a message when joined, which the transport does once, with its own framing.
Pieces = list[bytes | memoryview]
Unary = Callable[[Received], Awaitable[Pieces]]
# On the wire, a single request is a stream of one.
Streaming = Callable[[AsyncIterator[Received], Metadata], AsyncGenerator[Pieces, None]]
Parsed = TypeVar("Parsed", bound=Message)


@dataclass
class Methods:
    """One service's methods, by name."""

    unary: dict[str, Unary] = field(default_factory=dict)
    streaming: dict[str, Streaming] = field(default_factory=dict)

    def add(self, name: str, request_type: type[Parsed], answer: Callable[[Parsed], Awaitable[Message]]) -> None:
        """A unary method that is written in messages."""

        async def call(request: Received) -> Pieces:
            return [(await answer(parse(request_type, request))).SerializeToString()]

        self.unary[name] = call


def parse(message_type: type[Parsed], data: Received) -> Parsed:
    try:
        return message_type.FromString(bytes(data))
    except DecodeError:
        raise InvalidRequest(f"Invalid message - the bytes are not a {message_type.DESCRIPTOR.name}") from None
