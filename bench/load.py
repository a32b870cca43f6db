"""The loop that sends load from Python, times each call, and keeps its answer.

A client is a function without arguments that makes one call. It may be a coroutine function, or it may block.
"""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat, takewhile
from typing import NamedTuple

import uvloop

# One loop serves a whole benchmark, so that a client's connections can outlast a round.
run = uvloop.new_event_loop().run_until_complete


class Call(NamedTuple):
    answer: object
    sent: float
    ended: float

    @property
    def milliseconds(self):
        return 1000 * (self.ended - self.sent)


async def keep_calling(client, pauses):
    """Makes a call after each of the pauses, which are in seconds. With None, not even the event loop gets a turn."""
    calls, is_awaited = [], inspect.iscoroutinefunction(client)
    for pause in pauses:
        if pause is not None:
            await asyncio.sleep(pause)
        sent = time.perf_counter()
        calls.append(Call(await client() if is_awaited else client(), sent, time.perf_counter()))
    return calls


async def checked_round(clients, seconds, check):
    """Each client calls again once it is answered, until the time is over. `check` raises if an answer is wrong."""
    end, loop = time.perf_counter() + seconds, asyncio.get_running_loop()

    def start(client):
        calling = keep_calling(client, takewhile(lambda _: time.perf_counter() < end, repeat(None)))
        return calling if inspect.iscoroutinefunction(client) else loop.run_in_executor(threads, asyncio.run, calling)

    with ThreadPoolExecutor(len(clients)) as threads:
        async with asyncio.timeout(seconds + 60):
            calls = [call for own in await asyncio.gather(*map(start, clients)) for call in own]
    # The checks come afterwards, so that they take nothing from the server's cores.
    for call in calls:
        check(call.answer)
    return calls


async def beside(work, client, pauses):
    """Keeps calling until `work` is done, and gives the result of that work and the calls."""
    task = asyncio.ensure_future(work)
    calls = await keep_calling(client, takewhile(lambda _: not task.done(), pauses))
    return await task, calls


def span_seconds(calls):
    """From the start of the first call to the end of the last."""
    return max(call.ended for call in calls) - min(call.sent for call in calls)
