"""The steps from a request's bytes to its reply's, which every protocol shares.

A protocol supplies only a `Codec`. This module decides what leaves the event loop and what is charged to the budget.
"""

from abc import ABC, abstractmethod
from asyncio import to_thread
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from corkage.api.transport.messages import Body, Pieces
from corkage.core.inference import Call
from corkage.core.service import Service
from corkage.errors import Overloaded
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import LARGE_BYTES
from corkage.servables.interface import InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import bytes_of

# This gives the request's bytes, and charges them to the reservation.
Read = Callable[[ByteReservation], Awaitable[Body]]
Write = Callable[[Pieces], Awaitable[None]]
Answer = TypeVar("Answer")


class Codec(ABC):
    """One request in one protocol. Its methods may run on a thread."""

    def __init__(self, read: Read, model_name: str = "", model_version: str = "") -> None:
        """The name and the version come from the path, or else are set in `parse`."""
        self.read, self.model_name, self.model_version = read, model_name, model_version

    @abstractmethod
    def parse(self, body: Body, budget: DecodeBudget) -> Any:
        """The request as a document or a message, for `decode`."""

    def timeout_of(self, parsed: Any) -> int:
        """The microseconds that the request may wait, or 0. It is needed before the model's ports are known."""
        return 0

    @abstractmethod
    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest: ...

    @abstractmethod
    def encode(self, response: InferResponse) -> Pieces: ...

    def encoding_bytes(self, response: InferResponse) -> int:
        """About how much memory the encoded response takes, which also stands for the work of encoding it."""
        return sum(map(bytes_of, response.outputs))


async def run_inference(service: Service, labels: CallLabels, codec: Codec, memory: ByteReservation) -> Pieces:
    """The encoded answer, which stays charged to `memory` until the transport has sent it."""
    with service.call(labels, memory) as call:
        response = await call.infer(await receive_request(service, call, codec))
    return await _encode(codec, response, memory)


async def stream_inference(call: Call, codec: Codec, request: InferRequest, write: Write) -> None:
    async with aclosing(call.stream(request)) as responses:
        async for response in responses:
            await write_response(call, codec, response, write)


async def write_response(call: Call, codec: Codec, response: InferResponse, write: Write) -> None:
    with call.memory.part() as memory:
        await write(await _encode(codec, response, memory))


async def receive_request(service: Service, call: Call, codec: Codec) -> InferRequest:
    """Reads and parses a request before it leases the model, so that a slow sender cannot hold up a reload."""
    call.name, call.version, memory = codec.model_name, codec.model_version, call.memory
    body = await codec.read(memory)
    size, budget = len(body), DecodeBudget(service.settings.max_request_bytes, memory.take)
    parsed = codec.parse(body, budget) if size < LARGE_BYTES else await to_thread(codec.parse, body, budget)
    del body
    call.name, call.version = codec.model_name, codec.model_version
    arguments = parsed, (await call.acquire(codec.timeout_of(parsed))).loaded.info.inputs, budget
    request = codec.decode(*arguments) if size < LARGE_BYTES else await to_thread(codec.decode, *arguments)
    # What is left is the tensors, which are either views of the body or were made from one that is now dropped.
    decoded_size = sum(map(bytes_of, request.inputs))
    memory.add((decoded_size if decoded_size > size else size) - memory.size)
    memory.check(0)
    return request


def _encode(codec: Codec, response: InferResponse, memory: ByteReservation) -> Awaitable[Pieces]:
    return encode_reply(codec.encode, response, codec.encoding_bytes(response), memory)


async def encode_reply(
    encode: Callable[[Answer], Pieces], answer: Answer, estimate: int, memory: ByteReservation
) -> Pieces:
    """`estimate` is about how many bytes the reply will have."""
    try:
        # The work has been done, so a reply is given up only if others have taken the budget past its limit already.
        memory.check(0)
    except Overloaded as error:
        raise error.may_have_run() from None
    if estimate < LARGE_BYTES:
        pieces = encode(answer)
    else:
        with memory.part() as scratch:
            scratch.add(estimate)
            pieces = await to_thread(encode, answer)
    memory.add(sum(map(len, pieces)))
    return pieces
