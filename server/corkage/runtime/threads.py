"""The two ways to keep work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Decoding, encoding or copying less than this takes at most some tens of milliseconds, and usually under one.
LARGE_BYTES = 2**18


async def offload_if_large(size: int, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """For work that grows with a request's bytes. It shares the loop's few threads, which bounds how much runs."""
    return work(*arguments) if size < LARGE_BYTES else await asyncio.to_thread(work, *arguments)


async def run_blocking(work: Callable[[], Result]) -> Result:
    """For work that may block for long. It gets a thread of its own, which does not keep the program from exiting."""

    def run(future: Future[Result]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            # The traceback holds this frame, and a cycle would keep a half-loaded model in memory.
            del future

    future: Future[Result] = Future()
    threading.Thread(target=run, args=[future], name="blocking", daemon=True).start()
    awaited = asyncio.wrap_future(future)
    del future
    try:
        return await awaited
    finally:
        del awaited
