"""Loads a model with each candidate's settings, checks its answers, and measures it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from corkage.cli.load_generation import with_concurrency
from corkage.cli.tuning.answers import Tensors, answer, difference
from corkage.cli.tuning.candidates import Candidate
from corkage.servables.interface import InferRequest, Servable
from corkage.verification.verdicts import Verification

# Short trials differ by about this much anyway, so a later and more elaborate candidate has to win by more.
_NOISE = 1.05


@dataclass
class Trial:
    settings: Candidate
    # The fastest load within the budget, or else the lightest.
    measured: dict[str, Any] | None = None
    # Why it cannot be advised.
    objection: str | None = None


@dataclass
class Bench:
    samples: Sequence[Tensors]
    expected: Sequence[Tensors]
    tolerance: float
    seconds: float
    budget_ms: float | None

    async def run(self, settings: Candidate, servable: Servable, verification: Verification) -> Trial:
        # All at once, so that a model with batching answers them in batches.
        answers = await asyncio.gather(*(answer(servable, inputs) for inputs in [*self.samples] * 2))
        for expected, actual in zip(cycle(self.expected), answers):
            if problem := difference(expected, actual, self.tolerance):
                return Trial(settings, objection=f"other answers: {problem}")
        if verification and verification.status == "differs":
            return Trial(settings, objection=f"other answers: {verification.reason}")
        rows = max(inputs[0].shape[0] for inputs in self.samples) if servable.batching else 1
        clients = min(2 * servable.slots * (servable.batching.max_batch_size // rows if servable.batching else 1), 512)
        while True:
            measured = await self._measure(servable, clients)
            if self.budget_ms is None or measured["p99_ms"] <= self.budget_ms:
                return Trial(settings, measured)
            if clients == 1:
                return Trial(settings, measured, "over the latency budget")
            # Once a model is busy, latency grows in step with the number of clients.
            clients = max(1, min(clients // 2, int(clients * self.budget_ms / measured["p99_ms"])))

    async def _measure(self, servable: Servable, clients: int) -> dict[str, Any]:
        in_turn = cycle(self.samples)

        async def call() -> None:
            await servable.infer(InferRequest("", next(in_turn)))

        # The first batch of each size is the slowest.
        started = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(clients)))
        return await with_concurrency(call, clients, max(self.seconds, time.perf_counter() - started))


def best_of(trials: Sequence[Trial]) -> Trial | None:
    best, rate = None, 0.0
    for trial in trials:
        if trial.measured and not trial.objection and trial.measured["requests_per_second"] > rate * _NOISE:
            best, rate = trial, trial.measured["requests_per_second"]
    return best
