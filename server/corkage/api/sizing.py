"""Keeps the decoding and encoding of what is large off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from corkage.runtime.byte_budget import ByteReservation

Result = TypeVar("Result")


async def offload_if_large(size: int, large: int, work: Callable[..., Result], *arguments: object) -> Result:
    """While a request waits for a thread, its size counts as in flight."""
    if size < large:
        return work(*arguments)
    with ByteReservation() as holding:
        holding.take(size)
        return await asyncio.to_thread(work, *arguments)
