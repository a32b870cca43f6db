"""Moves a request's tensors out of shared memory, and its answer's into it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors.shared_memory import SharedMemoryRegistry

Result = TypeVar("Result")

# Copying more than this takes milliseconds, and is kept off the event loop.
_LARGE_BYTES = 2**23


async def read_shared_inputs(request: InferRequest, regions: SharedMemoryRegistry) -> None:
    if shared := request.shared:
        claimed = request.claimed = regions.claim(shared)
        with ByteReservation() as holding:
            holding.take(size := sum(each.place.size for each in shared.inputs))
            request.inputs += await _copy(size, lambda: [regions.read(each, claimed) for each in shared.inputs])


async def write_shared_outputs(request: InferRequest, response: InferResponse, regions: SharedMemoryRegistry) -> None:
    if request.shared and (claimed := request.claimed):
        places = request.shared.outputs
        tensors = [tensor for tensor in response.outputs if tensor.name in places]
        response.places = await _copy(
            sum(tensor.nbytes for tensor in tensors),
            lambda: {tensor.name: regions.write(tensor, places[tensor.name], claimed) for tensor in tensors},
        )


async def _copy(size: int, work: Callable[[], Result]) -> Result:
    return work() if size < _LARGE_BYTES else await asyncio.to_thread(work)
