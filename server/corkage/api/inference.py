"""The steps from a request's bytes to its reply's, which every protocol shares.

A protocol supplies only a `Codec`. This module decides what leaves the event loop and what is charged to the budget.
"""

from abc import ABC, abstractmethod
from asyncio import to_thread
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar, TypeVarTuple

from corkage.api.transport.exchange import Exchange
from corkage.api.transport.messages import Body, Pieces
from corkage.core.inference import Call
from corkage.core.service import Service
from corkage.errors import Overloaded
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import LARGE_BYTES
from corkage.scheduling.members import Apart
from corkage.scheduling.rows import merge_rows
from corkage.servables.interface import InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor, bytes_of

Write = Callable[[Pieces], Awaitable[None]]
Encoded = TypeVar("Encoded")
Arguments = TypeVarTuple("Arguments")


class Codec(ABC):
    """One request in one protocol. It may parse, decode and encode on a thread.

    In a group, the first member's codec decodes its own request, joins the others' values to it, and encodes for all.
    """

    labels: CallLabels
    exchange: Exchange
    # The name and the version come from the path, or else are set in `parse`.
    model_name = model_version = request_id = ""
    # A short body is parsed ahead of its call, to find its group.
    parsed: Any = None
    # If so, each response is given to `write`, and `send` gets only the last, or none.
    is_streaming = False

    @abstractmethod
    def read(self) -> Awaitable[Body]:
        """The request's bytes, which are charged to its call."""

    @abstractmethod
    def parse(self, body: Body, budget: DecodeBudget) -> Any:
        """The request as a document or a message, for `decode`."""

    def timeout_of(self, parsed: Any) -> int:
        """The microseconds that the request may wait, or 0. It is needed before the model's ports are known."""
        return 0

    def signature(self, parsed: Any) -> Hashable:
        """All that the request says but its model, its values and its id. With None or an error, it stays alone."""
        return None

    @abstractmethod
    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest: ...

    def join(self, own: list[Tensor], members: list[Any], ports: Ports) -> list[Tensor]:
        """The inputs of all these parsed requests, which have the same signature as the one that gave `own`.

        It raises an error unless each has exactly the values that such inputs take. A codec may know a quicker way.
        """
        inputs = [own, *(self.decode(parsed, ports, DecodeBudget(LARGE_BYTES)).inputs for parsed in members[1:])]
        if len({tuple([(each.name, each.datatype, each.shape) for each in tensors]) for tensors in inputs}) > 1:
            raise Apart
        return merge_rows(inputs)

    @abstractmethod
    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        """A reply for each id. If there are several, the outputs hold each member's rows in turn."""

    def encode_member(self, response: InferResponse, place: int, request_id: str) -> Pieces:
        """The reply of the member at this place in a group, from only its own outputs."""
        return self.encode(response, [request_id])[0]

    def encoding_bytes(self, response: InferResponse) -> int:
        """About how much memory the encoded response takes, which also stands for the work of encoding it."""
        return sum(map(bytes_of, response.outputs))

    @abstractmethod
    def send(self, reply: Pieces) -> None: ...

    async def write(self, reply: Pieces) -> None:
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        self.exchange.fail(error)


async def stream_inference(call: Call, codec: Codec, request: InferRequest, request_id: str, write: Write) -> None:
    async with aclosing(call.stream(request)) as responses:
        async for response in responses:
            await write_response(call, codec, response, request_id, write)


async def write_response(call: Call, codec: Codec, response: InferResponse, request_id: str, write: Write) -> None:
    with call.memory.part() as memory:
        (reply,) = await encoded(codec.encoding_bytes(response), memory, codec.encode, response, [request_id])
        memory.add(sum(map(len, reply)))
        await write(reply)


async def receive_request(service: Service, call: Call, codec: Codec) -> InferRequest:
    """Reads and parses a request before it leases the model, so that a slow sender cannot hold up a reload."""
    call.name, call.version, memory = codec.model_name, codec.model_version, call.memory
    body: Body | None
    if (body := codec.exchange.short_body()) is None:
        body = await codec.read()
    size, budget = len(body), DecodeBudget(service.settings.max_request_bytes, memory.take)
    if (parsed := codec.parsed) is None:
        parsed = codec.parse(body, budget) if size < LARGE_BYTES else await to_thread(codec.parse, body, budget)
    del body
    call.name, call.version, codec.parsed = codec.model_name, codec.model_version, None
    arguments = parsed, (await call.acquire(codec.timeout_of(parsed))).loaded.info.inputs, budget
    request = codec.decode(*arguments) if size < LARGE_BYTES else await to_thread(codec.decode, *arguments)
    # What is left is the tensors, which are either views of the body or were made from one that is now dropped.
    decoded_size = sum(map(bytes_of, request.inputs))
    memory.add((decoded_size if decoded_size > size else size) - memory.size)
    memory.check(0)
    return request


async def encoded(
    estimate: int, memory: ByteReservation, encode: Callable[[*Arguments], Encoded], *arguments: *Arguments
) -> Encoded:
    """`estimate` is about how many bytes the result will have. The caller charges those that it really has."""
    try:
        # The work has been done, so a reply is given up only if others have taken the budget past its limit already.
        memory.check(0)
    except Overloaded as error:
        raise error.may_have_run() from None
    if estimate < LARGE_BYTES:
        return encode(*arguments)
    with memory.part() as scratch:
        scratch.add(estimate)
        return await to_thread(encode, *arguments)
