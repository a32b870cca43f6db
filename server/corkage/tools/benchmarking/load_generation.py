"""Puts a model under load, and measures what comes back."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from corkage_client import Error

Call = Callable[[], Awaitable[object]]

# This is a fraction of one core. Python runs on one, so near this the client cannot send any faster.
_SATURATED = 0.85
_MOST_UNANSWERED = 4096


@dataclass
class Measurement:
    """The latencies and errors of one load step, and whether the client itself was the bottleneck."""

    latencies: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    # At a fixed rate, this counts the requests that the client could not send when they were due.
    late: int = 0
    _started: float = field(default_factory=time.perf_counter)
    _cpu_at_start: float = field(default_factory=time.thread_time)

    async def record(self, call: Call, due: float) -> None:
        try:
            await call()
            self.latencies.append(time.perf_counter() - due)
        except Error as error:
            self.errors[str(error)] += 1
            # A call may fail without ever yielding to the event loop, which would starve the other tasks.
            await asyncio.sleep(0)

    def summary(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        busy = (time.thread_time() - self._cpu_at_start) / seconds
        requests = len(self.latencies) + self.errors.total()
        percentiles = {
            f"p{p}_ms": float(np.percentile(self.latencies, p)) * 1000 if self.latencies else None for p in (50, 95, 99)
        }
        return {
            "requests_per_second": len(self.latencies) / seconds,
            **percentiles,
            "requests": requests,
            "errors": dict(self.errors.most_common(5)),
            "failed": self.errors.total(),
            "client_cpu": busy,
            "client_is_bottleneck": busy > _SATURATED or self.late > requests / 10,
        }


async def with_concurrency(call: Call, clients: int, seconds: float) -> dict[str, Any]:
    """Each client sends its next request when its last is answered."""
    measurement, end = Measurement(), time.perf_counter() + seconds

    async def keep_calling() -> None:
        # On a busy machine a short step may be over before its first request, and would then have no figures.
        await measurement.record(call, time.perf_counter())
        while (now := time.perf_counter()) < end:
            await measurement.record(call, now)

    await asyncio.gather(*(keep_calling() for _ in range(clients)))
    return {"concurrency": clients} | measurement.summary()


async def at_rate(call: Call, rate: float, seconds: float) -> dict[str, Any]:
    """Sends requests on schedule, whatever comes back. A late request's latency counts from when it was due."""
    measurement, start = Measurement(), time.perf_counter()
    unanswered: set[asyncio.Task[None]] = set()
    for index in range(max(1, round(rate * seconds))):
        due = start + index / rate
        await asyncio.sleep(due - time.perf_counter())
        # The loop's timers count whole milliseconds, so it may also wake a little early.
        now = time.perf_counter()
        measurement.late += now - due > 0.01
        if now > start + seconds + 1:
            break
        if len(unanswered) >= _MOST_UNANSWERED:
            measurement.errors[f"Not sent, since {_MOST_UNANSWERED} requests were unanswered"] += 1
            continue
        unanswered.add(task := asyncio.create_task(measurement.record(call, min(due, now))))
        task.add_done_callback(unanswered.discard)
    await asyncio.gather(*unanswered, asyncio.sleep(start + seconds - time.perf_counter()))
    return {"rate": rate} | measurement.summary()
