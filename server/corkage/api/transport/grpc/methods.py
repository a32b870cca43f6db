"""What a gRPC method is to either transport: bytes in and bytes out, or a domain error."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from corkage.api.transport.admission import Admission
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest
from corkage.runtime.byte_budget import ByteReservation

Metadata = Mapping[str, str | bytes]
Parsed = TypeVar("Parsed", bound=Message)


class Method(NamedTuple):
    """A handler, and what the transport has to know before it calls that."""

    # A unary method returns its reply. A streaming one writes its replies to the exchange.
    handler: Callable[["GrpcExchange"], Awaitable[Pieces | None]]
    is_streaming: bool = False
    # Any other method takes only small messages.
    carries_tensors: bool = False
    needs_key: bool = True


# One service's methods, by name.
Methods = dict[str, Method]


class GrpcExchange(ABC):
    """One call, as its method sees it. The transport closes `memory` once the call's last reply has been sent."""

    def __init__(self, method: Method, admission: Admission) -> None:
        self.method, self.admission = method, admission
        self.limit = admission.tensor_limit if method.carries_tensors else admission.control_limit
        self.memory, self._task = ByteReservation(admission.budget), asyncio.current_task()

    async def run(self) -> Pieces | None:
        if key := self.admission.key:
            if self.method.needs_key:
                key.check(str(self.metadata().get("authorization", "")).encode())
        # A browser speaks HTTP/2 only over TLS, where the certificate already rules out every foreign name.
        elif self.admission.settings.tls_cert and (origin := self.metadata().get("origin")):
            self.admission.origins.check(str(origin))
        return await self.method.handler(self)

    @abstractmethod
    def metadata(self) -> Metadata: ...

    @abstractmethod
    async def read(self, memory: ByteReservation) -> Body | None:
        """The next message, decompressed and charged to `memory`. None means that the client has sent its last."""

    @abstractmethod
    async def write(self, pieces: Pieces) -> None:
        """Returns once the transport has room for more."""

    async def _abandon(self) -> None:
        """For a write that finds the client gone. A method knows of that only as being cancelled."""
        assert self._task
        self._task.cancel()
        await asyncio.Future()

    async def read_one(self, memory: ByteReservation) -> Body:
        if (message := await self.read(memory)) is None:
            raise InvalidRequest("Invalid message - the call ended without one")
        return message


def unary(request_type: type[Parsed], answer: Callable[[Parsed], Awaitable[Message]], needs_key: bool = True) -> Method:
    """A method that is written in messages, and not in bytes."""

    async def handler(exchange: GrpcExchange) -> Pieces:
        reply = (await answer(parse(request_type, await exchange.read_one(exchange.memory)))).SerializeToString()
        exchange.memory.add(len(reply))
        return [reply]

    return Method(handler, needs_key=needs_key)


def parse(message_type: type[Parsed], data: Body) -> Parsed:
    try:
        return message_type.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidRequest(f"Invalid message - the bytes are not a {message_type.DESCRIPTOR.name}") from None
