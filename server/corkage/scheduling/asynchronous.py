"""Schedules slots that are awaited, as calls to another process are."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from corkage.runtime.threads import offload_if_large
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.queue import Job
from corkage.scheduling.scheduler import Scheduler, deliver
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

AsyncSlot = Callable[[Sequence[Tensor], Parameters], Awaitable[Any]]


class TaskScheduler(Scheduler[AsyncSlot]):
    """Each busy slot works through the queue in a task of its own."""

    def __init__(self, slots: Sequence[AsyncSlot], max_queue_size: int, policy: BatchPolicy | None) -> None:
        super().__init__(slots, max_queue_size, policy)
        self._grown = asyncio.Event()
        self._workers: set[asyncio.Task[None]] = set()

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
            if len(jobs) == 1:
                return [await slot(jobs[0].inputs, jobs[0].parameters)]
            inputs = await offload_if_large(sum([t.nbytes for job in jobs for t in job.inputs]), self._merge, jobs)
            outputs = await slot(inputs, jobs[0].parameters)
            return await offload_if_large(sum([tensor.nbytes for tensor in outputs]), self._split, jobs, outputs)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [None if job.answer.done() else (await self._execute(slot, [job]))[0] for job in jobs]
