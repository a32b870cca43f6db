"""Checks the answers that a candidate's settings give, and measures them under rising load."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from corkage.tools.benchmarking.load_generation import with_concurrency
from corkage.tools.tuning.candidates import Flags
from corkage.tools.tuning.samples import KnownAnswer, Tensors
from corkage.tools.tuning.subject import Candidate
from corkage.verification.agreement import compare_answers, worst_beyond

# This is what was measured with one number of clients.
Load = dict[str, Any]

_MOST_CLIENTS = 512
_TOO_SLOW = "over the latency budget"


class Goal(NamedTuple):
    tolerance: float
    seconds: float
    budget_ms: float | None


@dataclass
class Trial:
    settings: Candidate
    # This is the fastest load within the budget, or else the lightest.
    measured: Load | None = None
    # This says why the settings cannot be advised.
    objection: str | None = None
    loads: list[Load] = field(default_factory=list)
    # Only a trial that went through a server has these.
    flags: Flags | None = None
    # With a stated accuracy, this is what `.../runtime` says of it.
    accuracy: dict[str, Any] | None = None

    @property
    def rung(self) -> str | None:
        return self.accuracy["chosen"] if self.accuracy and self.accuracy["chosen"] != "FP32" else None

    @property
    def is_right(self) -> bool:
        return self.objection in (None, _TOO_SLOW)

    @property
    def rate(self) -> float:
        return self.measured["requests_per_second"] if self.measured and not self.objection else 0


class TrialTarget(Protocol):
    """A servable in this process, or a server."""

    async def answer(self, sample: KnownAnswer) -> Tensors: ...

    def caller(self, samples: Sequence[KnownAnswer]) -> Callable[[], Awaitable[object]]:
        """A function that sends the next of the samples, and spends as little as it can on the reply."""


@dataclass
class Bench:
    samples: Sequence[KnownAnswer]
    goal: Goal

    async def run(self, trial: Trial, target: TrialTarget, most_clients: int) -> None:
        """Fills the trial in. The answers of a quicker precision have been judged by its ladder."""
        if not trial.rung:
            await self._check(trial, target)
            if trial.objection:
                return
        budget, most_clients = self.goal.budget_ms or math.inf, min(most_clients, _MOST_CLIENTS)
        call = target.caller(self.samples)
        for clients in sorted({1, round(math.sqrt(most_clients)), most_clients}):
            trial.loads.append(load := await self._measure(call, clients))
            if load["p99_ms"] > budget:
                # Once a model is busy, latency grows in step with the number of clients.
                fitting = int(0.9 * clients * budget / load["p99_ms"])
                if clients > 1 and fitting > trial.loads[-2]["concurrency"]:
                    trial.loads.insert(-1, await self._measure(call, fitting))
                break
        within = [load for load in trial.loads if load["p99_ms"] <= budget]
        trial.measured = max(within, key=lambda load: load["requests_per_second"], default=trial.loads[0])
        trial.objection = trial.objection or (None if within else _TOO_SLOW)

    async def _check(self, trial: Trial, target: TrialTarget) -> None:
        for expected, actual in await _answers(target, [*self.samples] * 2):
            if problem := worst_beyond(self.goal.tolerance, compare_answers(expected, actual)):
                trial.objection = f"other answers: {problem}"
                return

    async def _measure(self, call: Callable[[], Awaitable[object]], clients: int) -> Load:
        # The first batch of each size is the slowest.
        started = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(clients)))
        return await with_concurrency(call, clients, max(self.goal.seconds, time.perf_counter() - started))


async def _answers(target: TrialTarget, samples: Sequence[KnownAnswer]) -> list[tuple[Tensors, Tensors]]:
    """Each expected answer with the actual one. Many are sent at once, so that batching gets to merge them."""
    room = asyncio.Semaphore(_MOST_CLIENTS)

    async def ask(sample: KnownAnswer) -> Tensors:
        async with room:
            return await target.answer(sample)

    answers = await asyncio.gather(*map(ask, samples))
    return [(s.expected, actual) for s, actual in zip(samples, answers, strict=True) if s.expected is not None]
