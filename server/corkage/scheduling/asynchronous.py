"""Schedules slots that are awaited, as calls to another process are."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from corkage.errors import InferenceFailed
from corkage.runtime.threads import offload_if_large
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.members import Absences, Outcome, share_of, together
from corkage.scheduling.queue import Job
from corkage.scheduling.scheduler import Scheduler, deliver
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

# The future is done once the call is no longer wanted. A slot that can stop then does so, and raises an exception.
AsyncSlot = Callable[[Sequence[Tensor], Parameters, asyncio.Future[None]], Awaitable[Any]]

# A batch is overdue after this many times as long as any batch has needed, and never before these seconds.
_OVERDUE_TIMES, _OVERDUE_SECONDS = 2, 1


class _Call(NamedTuple):
    jobs: list[Job]
    started: float
    unwanted: asyncio.Future[None]


class TaskScheduler(Scheduler[AsyncSlot]):
    """Each busy slot works through the queue in a task of its own."""

    def __init__(self, slots: Sequence[AsyncSlot], max_queue_size: int, policy: BatchPolicy | None) -> None:
        super().__init__(slots, max_queue_size, policy)
        self._grown = asyncio.Event()
        self._workers: set[asyncio.Task[None]] = set()
        self._calls: dict[Job, _Call] = {}
        self._longest_seconds = 0.0

    def _wake_for(self, job: Job) -> None:
        self._grown.set()
        if self._idle:
            worker = job.answer.get_loop().create_task(self._work(self._idle.pop()))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)

    async def _work(self, slot: AsyncSlot) -> None:
        while pulled := self._pull(slot):
            if isinstance(pulled, list):
                started = time.monotonic()
                outcomes = await self._execute(slot, pulled)
                self._ran(pulled, started)
                deliver(pulled, outcomes)
                # The tensors may hold shared memory that the next call could use.
                del outcomes, pulled
            else:
                self._grown.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._grown.wait(), pulled)

    async def _execute(self, slot: AsyncSlot, jobs: list[Job]) -> Sequence[object]:
        try:
            return await self._call(slot, jobs)
        except Exception as error:
            if len(jobs) == jobs[0].members == 1:
                return [error]
        return [None if job.answer.done() else await self._one_by_one(slot, job) for job in jobs]

    async def _one_by_one(self, slot: AsyncSlot, job: Job) -> object:
        if job.members == 1:
            return (await self._execute(slot, [job]))[0]
        return together([await self._member_alone(slot, job, place) for place in range(job.members)])

    async def _member_alone(self, slot: AsyncSlot, job: Job, place: int) -> Outcome:
        """Its call is given up as soon as its own client leaves."""
        unwanted: asyncio.Future[None] = job.answer.get_loop().create_future()
        absences = job.absences or Absences()
        absences.on_change = lambda: _give_up(unwanted) if place in absences.places else None
        self._calls[job] = _Call([job], time.monotonic(), unwanted)
        try:
            if place in absences.places or job.answer.done():
                raise InferenceFailed("The client has left")
            outputs: list[Tensor] = await slot(share_of(job.inputs, job.members, place), job.parameters, unwanted)
            return outputs
        except Exception as error:
            return error
        finally:
            absences.on_change = None
            del self._calls[job]

    async def _call(self, slot: AsyncSlot, jobs: list[Job]) -> Sequence[object]:
        call = _Call(jobs, time.monotonic(), jobs[0].answer.get_loop().create_future())
        for job in jobs:
            self._calls[job] = call
            if job.absences:
                job.absences.on_change = partial(self._give_up_if_overdue, call)
                if job.absences.places:
                    self._give_up_if_overdue(call)
        try:
            if len(jobs) == jobs[0].members == 1:
                return [await slot(jobs[0].inputs, jobs[0].parameters, call.unwanted)]
            inputs = await offload_if_large(sum([t.nbytes for job in jobs for t in job.inputs]), self._merge, jobs)
            outputs = await slot(inputs, jobs[0].parameters, call.unwanted)
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - call.started)
            return await offload_if_large(sum([tensor.nbytes for tensor in outputs]), self._split, jobs, outputs)
        finally:
            for job in jobs:
                del self._calls[job]
                if job.absences:
                    job.absences.on_change = None

    def _withdraw(self, job: Job) -> bool:
        if job.answer.cancelled() and (call := self._calls.get(job)):
            if all(each.answer.done() for each in call.jobs):
                _give_up(call.unwanted)
            else:
                self._give_up_if_overdue(call)
        return super()._withdraw(job)

    def _give_up_if_overdue(self, call: _Call) -> None:
        """A client has left. The others lose nothing if their batch ends in time. If it hangs, they run again."""
        overdue_at = call.started + max(_OVERDUE_SECONDS, _OVERDUE_TIMES * self._longest_seconds)
        call.unwanted.get_loop().call_later(overdue_at - time.monotonic(), _give_up, call.unwanted)


def _give_up(unwanted: asyncio.Future[None]) -> None:
    if not unwanted.done():
        unwanted.set_result(None)
