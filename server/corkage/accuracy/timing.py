"""How much faster one servable gets through requests than another."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import cycle, islice
from statistics import median

from corkage.accuracy.trial_requests import Request
from corkage.servables.interface import Servable
from corkage.telemetry.counters import ServableKind
from corkage.tensors.tensor import Tensor

Ask = Callable[[Servable, Request], Awaitable[list[Tensor]]]

_ROUNDS, _ROUND_SECONDS = 7, 0.15
_MOST_BATCHED = 8


async def speed_ratio(ask: Ask, before: Servable, after: Servable, requests: Sequence[Request]) -> float:
    """They take turns at the same requests, so that the server's own traffic slows both alike."""
    batching = before.batching if before.kind is ServableKind.MODEL else None
    clients = 2 * before.slots * (min(batching.max_batch_size, _MOST_BATCHED) if batching else 1)

    async def seconds(servable: Servable, some: list[Request]) -> float:
        async def keep_asking() -> None:
            for request in waiting:
                await ask(servable, request)

        started, waiting = time.perf_counter(), iter(some)
        await asyncio.gather(*(keep_asking() for _ in range(clients)))
        return time.perf_counter() - started

    in_turn, ratios = cycle(requests), []
    count = clients * max(1, round(_ROUND_SECONDS / await seconds(before, list(islice(in_turn, clients)))))
    for _ in range(_ROUNDS):
        some = list(islice(in_turn, count))
        ratios.append(await seconds(before, some) / await seconds(after, some))
    return median(ratios)
