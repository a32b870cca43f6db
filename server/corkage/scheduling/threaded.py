"""Schedules slots that block, as an engine's do."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter

from corkage.engines.interface import Slot
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.inline_policy import LONGEST_TURN_SECONDS, InlinePolicy
from corkage.scheduling.members import Outcome, share_of, together
from corkage.scheduling.queue import Job
from corkage.scheduling.scheduler import Scheduler, deliver
from corkage.tensors.tensor import Tensor, bytes_of

_runs_inline = attrgetter("runs_inline")


class ThreadScheduler(Scheduler[Slot]):
    """A slot works through the queue on a thread, or on the event loop while every waiting job may run inline."""

    def __init__(
        self, slots: Sequence[Slot], max_queue_size: int, policy: BatchPolicy | None, inline: InlinePolicy | None = None
    ) -> None:
        super().__init__(slots, max_queue_size, policy)
        self._inline = inline
        self._grown = threading.Condition(self._lock)
        self._drain_scheduled = False
        self._threads = ThreadPoolExecutor(len(slots), "slot")

    def _run_at_once(self, job: Job) -> bool:
        """Only the first job of a turn runs so. Any that follow it wait for the turn's end, and share a batch."""
        if not job.runs_inline or self._drain_scheduled or self._waiting or not self._idle:
            return False
        if job.members > 1 and not self._fits_a_turn([job]):
            return False
        self._drain_scheduled, slot = True, self._idle.pop()
        job.answer.get_loop().call_soon(self._work_on_loop, slot)
        with self._lock:
            self._not_running -= 1
        deliver([job], self._run(slot, [job]))
        return True

    def _wake_for(self, job: Job) -> None:
        if self._delay_seconds:
            with self._lock:
                self._grown.notify()
        if not self._idle:
            return
        if not job.runs_inline:
            self._threads.submit(self._work, self._idle.pop())
        elif not self._drain_scheduled:
            # The loop first decodes all requests that arrived together. They can then share a batch, and doing each
            # stage for all of them keeps its code in the processor's caches, which nearly doubles the rate.
            self._drain_scheduled = True
            job.answer.get_loop().call_soon(self._work_on_loop, self._idle.pop())

    def _work_on_loop(self, slot: Slot) -> None:
        self._drain_scheduled = False
        if not self._waiting:
            self._idle.append(slot)
            return
        with self._lock:
            all_inline = all(map(_runs_inline, self._waiting))
        if not all_inline:
            self._threads.submit(self._work, slot)
            return
        started = time.monotonic()
        while jobs := self._next(slot):
            if not self._fits_a_turn(jobs):
                self._threads.submit(self._work, slot, jobs)
                return
            deliver(jobs, self._run(slot, jobs))
            if time.monotonic() - started > LONGEST_TURN_SECONDS:
                self._drain_scheduled = True
                jobs[0].answer.get_loop().call_soon(self._work_on_loop, slot)
                return

    def _fits_a_turn(self, jobs: list[Job]) -> bool:
        if not (self._policy and self._inline) or len(jobs) == jobs[0].members == 1:
            return True
        return sum([sum(map(bytes_of, job.inputs)) for job in jobs]) <= self._inline.most_batch_bytes

    def _work(self, slot: Slot, jobs: list[Job] | None = None) -> None:
        while jobs := jobs or self._next(slot):
            jobs[0].answer.get_loop().call_soon_threadsafe(deliver, jobs, self._run(slot, jobs))
            jobs = None

    def _run(self, slot: Slot, jobs: list[Job]) -> Sequence[object]:
        started = time.monotonic()
        outcomes = self._execute(slot, jobs)
        self._ran(jobs, started)
        return outcomes

    def _next(self, slot: Slot) -> list[Job]:
        with self._lock:
            while not isinstance(pulled := self._pull(slot), list):
                self._grown.wait(pulled)
            return pulled

    def _execute(self, slot: Slot, jobs: list[Job]) -> Sequence[object]:
        if len(jobs) == 1 and jobs[0].members == 1:
            return [_outcome(slot, jobs[0].inputs)]
        if self._policy:
            # If the batch fails, any request may be at fault, so each gets a run of its own.
            with suppress(Exception):
                return self._split(jobs, slot(self._merge(jobs)))
        return [None if job.answer.done() else _one_by_one(slot, job) for job in jobs]


def _one_by_one(slot: Slot, job: Job) -> object:
    if job.members == 1:
        return _outcome(slot, job.inputs)
    return together([_outcome(slot, share_of(job.inputs, job.members, member)) for member in range(job.members)])


def _outcome(slot: Slot, inputs: Sequence[Tensor]) -> Outcome:
    try:
        return slot(inputs)
    except Exception as error:
        return error
