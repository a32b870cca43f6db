"""Threads for work that may block for long, and so must not take the few that decode requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# A slot borrows a thread only while it has work, so idle models cost none. Slots bound the count, not the pool.
BLOCKING_WORK = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="blocking")


async def run_blocking(work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(BLOCKING_WORK, work)
