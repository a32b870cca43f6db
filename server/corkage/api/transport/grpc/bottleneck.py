"""Notices when grpcio is what limits a model's rate."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping

from corkage.telemetry.counters import Counters

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 3.0
# This is a share of one core. grpcio's own thread needs the interpreter for much of the rest.
_BUSY_LOOP = 0.6
# A call takes grpcio about a quarter of a millisecond, so with fewer it is something else that keeps the loop busy.
_MANY_CALLS_PER_SECOND = 1000

# These count inference requests by their interface and their model's name.
Calls = Counter[tuple[str, str]]


def limited_model(calls: Calls, seconds: float) -> str | None:
    """The model that grpcio held back the most, given the calls of some seconds in which the event loop was busy."""
    over_grpc = Counter({name: count for (interface, name), count in calls.items() if interface == "gRPC"})
    is_limiting = over_grpc.total() > max(calls.total() / 2, _MANY_CALLS_PER_SECOND * seconds)
    return over_grpc.most_common(1)[0][0] if is_limiting else None


async def report_once(counters: Mapping[tuple[str, int], Counters]) -> None:
    """Returns once it has logged. It reads the counters only while the event loop is busy."""
    before: Calls | None = None
    while True:
        started, cpu_at_start = time.monotonic(), time.thread_time()
        await asyncio.sleep(_INTERVAL_SECONDS)
        seconds = time.monotonic() - started
        after = _calls_so_far(counters) if time.thread_time() - cpu_at_start >= _BUSY_LOOP * seconds else None
        if before and after and (name := limited_model(after - before, seconds)):
            log.warning(
                "The gRPC transport limits %r: at %.0f calls a second, grpcio keeps this process busy. "
                "Try --grpc_transport h2 or more --workers, or let `corkage tune` compare them",
                name,
                (after - before)["gRPC", name] / seconds,
            )
            return
        before = after


def _calls_so_far(counters: Mapping[tuple[str, int], Counters]) -> Calls:
    calls: Calls = Counter()
    for (name, _), counts in counters.items():
        for labels, timings in counts.succeeded.items():
            # The calls that a graph makes to its models come by no interface.
            if labels.interface:
                calls[labels.interface, name] += timings.count
    return calls
