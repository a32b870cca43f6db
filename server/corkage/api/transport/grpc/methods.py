"""What a gRPC method is to either transport: bytes in and bytes out, or a domain error."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from corkage.api.transport.admission import Admission
from corkage.api.transport.exchange import Exchange
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, public_error
from corkage.runtime.byte_budget import ByteReservation
from corkage.telemetry.calls import work_for

Request = TypeVar("Request")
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


class GrpcExchange(Exchange):
    """One call, as its method sees it."""

    # This is the metadata, with the names in lower case.
    headers: Mapping[bytes, bytes]
    # An inference request waits here for its codec.
    message: Body | None = None
    _outcome: asyncio.Future[Pieces | Exception] | None = None

    def __init__(self, method: Method, admission: Admission, loop: asyncio.AbstractEventLoop) -> None:
        self.method, self.admission, self._loop = method, admission, loop
        self.limit = admission.tensor_limit if method.carries_tensors else admission.control_limit
        self.memory, self._task = ByteReservation(admission.budget), asyncio.current_task(loop)

    def run(self) -> Awaitable[Pieces | None]:
        if key := self.admission.key:
            if self.method.needs_key:
                key.check(self.headers.get(b"authorization", b""))
        # A browser speaks HTTP/2 only over TLS, where the certificate already rules out every foreign name.
        elif self.admission.settings.tls_cert and (origin := self.headers.get(b"origin")):
            self.admission.origins.check(origin.decode("latin-1"))
        if self.record:
            work_for([self.record])
        return self.method.handler(self)

    async def answered_by(self, take: Callable[[Request], None], request: Request) -> Pieces:
        """Reads the call's one message, and hands the request to whoever will `settle` it."""
        self.message = await self.read_one(self.memory)
        self._outcome = self._loop.create_future()
        take(request)
        try:
            if isinstance(outcome := await self._outcome, Exception):
                raise outcome
            return outcome
        except asyncio.CancelledError:
            self.leave()
            raise
        finally:
            # An error's traceback holds this frame, so the two would keep each other.
            self._outcome = outcome = None  # type: ignore[assignment]

    def settle(self, outcome: Pieces | Exception) -> None:
        if self._outcome and not self._outcome.done():
            if not isinstance(outcome, Exception):
                self.memory.add(sum(map(len, outcome)))
            self._outcome.set_result(outcome)

    def fail(self, error: Exception) -> None:
        if not self.disconnected:
            # A group's members share one error, and raising that would keep them all in its traceback.
            self.settle((known := public_error(error)).reworded(str(known)))

    def short_body(self) -> bytes | None:
        message = self.message
        return bytes(message) if message is not None and len(message) <= self.admission.short_bytes else None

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
