"""A bounded queue in front of a servable's slots, from which each free slot pulls the next batch."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager, nullcontext
from operator import attrgetter
from typing import Any, Generic, TypeVar

from corkage.errors import QueueFull, QueueTimeout
from corkage.runtime.threads import offload_if_large
from corkage.scheduling.batching import BatchPolicy, Size, join_parts
from corkage.scheduling.members import Absences, Apart, as_answer
from corkage.scheduling.queue import LEAST_URGENT, Job, enqueue, take
from corkage.scheduling.rows import check_rows, split_rows
from corkage.telemetry import traces
from corkage.telemetry.counters import Counters
from corkage.telemetry.node_timer import note_wait
from corkage.telemetry.run_timer import note_run
from corkage.tensors.parameters import SCHEDULING_KEYS, Parameters, is_whole_number
from corkage.tensors.tensor import Tensor, bytes_of

Slot = TypeVar("Slot")

_UNBATCHED = Size(rows=1)
# Even an empty part of a request is about this much work to make.
_PART_BYTES = 512
_size_of = attrgetter("size")


class Scheduler(ABC, Generic[Slot]):
    """Owns the queue, its limits and its counts. A subclass says whether a slot works on a thread or in a task."""

    def __init__(self, slots: Sequence[Slot], max_queue_size: int, policy: BatchPolicy | None) -> None:
        self._max_queue_size, self._policy = max_queue_size, policy
        self._delay_seconds = policy.settings.max_queue_delay_microseconds / 1e6 if policy else 0
        self._counters = Counters()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: deque[Job] = deque()
        # The limit and the gauge count requests, of which a job may hold several.
        self._waiting_requests = 0
        # Only the event loop takes from this. It is a stack, so that a light load keeps one slot warm.
        self._idle = list(reversed(slots))
        self._not_running = self._slot_count = len(slots)
        # The later parts of large requests take turns to enter the queue, and count as waiting meanwhile.
        self._turns, self._held_back = asyncio.Semaphore(len(slots)), 0

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        counters.sources.add(self)

    def gauges(self) -> dict[str, int]:
        return {"waiting": self._waiting_requests + self._held_back, "running": self._slot_count - self._not_running}

    async def run(
        self,
        inputs: Sequence[Tensor],
        parameters: Parameters,
        company: Hashable = None,
        runs_inline: bool = False,
        members: int = 1,
        absences: Absences | None = None,
    ) -> Any:
        """What the slot gave. Only requests of the same company share a batch.

        Several members have to fit into one batch. They may get Apart in place of an answer.
        """
        if not self._policy:
            return await self._queue(inputs, _UNBATCHED, parameters, runs_inline, members)
        size = self._policy.measure(inputs, company)
        if size.rows <= self._policy.most_rows(size.length):
            return await self._queue(
                inputs, size, parameters, runs_inline and not self._delay_seconds, members, absences
            )
        rows = self._policy.part_rows(size)
        work = len(rows) * _PART_BYTES
        parts = await offload_if_large(work + sum(map(bytes_of, inputs)), split_rows, inputs, rows)
        answers = await self.run_parts(parts, parameters, company)
        work += sum([tensor.nbytes for outputs in answers for tensor in outputs])
        return await offload_if_large(work, join_parts, answers, rows)

    async def run_parts(
        self, parts: Sequence[Sequence[Tensor]], parameters: Parameters, company: Hashable = None
    ) -> list[Sequence[Tensor]]:
        """The answer to each part of one request. A part has to fit into a batch.

        A request never has more parts under way than there are slots, and neither have all requests together, apart
        from their first. A small request therefore waits for one run of a large one, and no more.
        """
        if len(parts) == 1:
            return [await self.run(parts[0], parameters, company)]
        answers: list[Sequence[Tensor]] = [[]] * len(parts)
        in_turn = enumerate(parts)

        async def run_next_parts() -> None:
            assert self._policy
            for index, part in in_turn:
                async with self._turn() if index else nullcontext():
                    size = self._policy.measure(part, company)
                    answers[index] = await self._queue(part, size, parameters, runs_inline=False, part=index)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(len(parts), self._slot_count) - 1):
                    tasks.create_task(run_next_parts())
                # The first part is admitted here, before those tasks start.
                await run_next_parts()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return answers

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._held_back += 1
        try:
            await self._turns.acquire()
        finally:
            self._held_back -= 1
        try:
            yield
        finally:
            self._turns.release()

    async def _queue(
        self,
        inputs: Sequence[Tensor],
        size: Size,
        parameters: Parameters,
        runs_inline: bool,
        members: int = 1,
        absences: Absences | None = None,
        part: int | None = None,
    ) -> Any:
        """A request is admitted as a whole, so neither a full queue nor its timeout stops a part after the first."""
        # The loop is kept, since asking for the running one is a system call.
        loop = self._loop = self._loop or asyncio.get_running_loop()
        now, timeout = time.monotonic(), 0
        due_at = now + self._delay_seconds if part is None else now
        job = Job(inputs, parameters, loop.create_future(), now, due_at, runs_inline, size, members, absences)
        if parameters:
            job.priority, timeout = [
                each if is_whole_number(each) else 0 for each in map(parameters.get, SCHEDULING_KEYS)
            ]
            job.priority = job.priority or LEAST_URGENT
        if not self._run_at_once(job):
            self._admit(job, is_later_part=bool(part))
        expiry = loop.call_later(timeout / 1e6, self._expire, job, timeout) if timeout and not part else None
        try:
            return await job.answer
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            if expiry:
                expiry.cancel()
            if job.run:
                # Without batches, the members have run one after the other.
                note_run((job.run[1] - job.run[0]) / (1 if self._policy else members))
                if not part:
                    note_wait(job.run[0] - now)
            if traces.PARENTS.get():
                _trace(job)
            # An error's traceback holds this frame, and the job would hold the error and its tensors in a cycle.
            del job

    def _run_at_once(self, job: Job) -> bool:
        """A subclass may answer a job that need not wait, without its entering the queue."""
        return False

    def _admit(self, job: Job, *, is_later_part: bool) -> None:
        with self._lock:
            # A job that a free slot is about to pull is not waiting.
            waiting = self._waiting_requests + job.members + self._held_back - self._not_running
            if waiting > self._max_queue_size and not is_later_part:
                if job.members > 1:
                    # There may be room for some of them.
                    raise Apart
                raise QueueFull(
                    f"Exceeds maximum queue size - {self._max_queue_size} requests are waiting (max_queue_size)"
                )
            enqueue(self._waiting, job)
            self._waiting_requests += job.members
        self._wake_for(job)

    @abstractmethod
    def _wake_for(self, job: Job) -> None:
        """Sees to it that a slot will look at the queue, which has just gained this job."""

    def _pull(self, slot: Slot) -> list[Job] | float:
        """A batch, or the seconds to wait for one to fill. An empty batch leaves the slot idle.

        The caller holds the lock.
        """
        if not self._waiting:
            self._idle.append(slot)
            return []
        positions = [0]
        if self._policy and (len(self._waiting) > 1 or self._delay_seconds):
            positions, is_full = self._policy.choose(map(_size_of, self._waiting))
            if self._delay_seconds and not is_full:
                # A job further back may be due first, and cannot run before this batch has.
                wait = min([job.due_at for job in self._waiting]) - time.monotonic()
                if wait > 0:
                    return wait
        self._not_running -= 1
        for job in (jobs := take(self._waiting, positions)):
            self._waiting_requests -= job.members
        return jobs

    def _merge(self, jobs: list[Job]) -> Sequence[Tensor]:
        if len(jobs) == 1 or not self._policy:
            return jobs[0].inputs
        return self._policy.merge([job.inputs for job in jobs], [job.size for job in jobs])

    def _split(self, jobs: list[Job], outputs: Any) -> Sequence[object]:
        assert self._policy
        if len(jobs) == 1:
            check_rows(outputs, jobs[0].size.rows)
            return [as_answer(outputs, jobs[0].members)]
        shares = self._policy.split(outputs, [job.size for job in jobs])
        return [as_answer(share, job.members) for share, job in zip(shares, jobs, strict=True)]

    def _ran(self, jobs: list[Job], started: float) -> None:
        ended, rows, waits = time.monotonic(), 0, []
        for job in jobs:
            rows += job.size.rows
            waits.append((started - job.queued_at, job.members))
        for job in jobs:
            job.run = started, ended, rows
        runs = 1 if self._policy else jobs[0].members
        with self._lock:
            self._counters.count_run(waits, rows=rows, took=(ended - started) / runs, runs=runs)
            self._not_running += 1

    def _withdraw(self, job: Job) -> bool:
        with self._lock:
            try:
                self._waiting.remove(job)
            except ValueError:
                return False
            self._waiting_requests -= job.members
        return True

    def _expire(self, job: Job, timeout: int) -> None:
        if self._withdraw(job):
            deliver([job], [QueueTimeout(f"Request timeout expired - it waited {timeout} microseconds in the queue")])


def _trace(job: Job) -> None:
    traces.past_span("queue", job.queued_at, job.run[0] if job.run else time.monotonic())
    if job.run:
        traces.past_span("inference", *job.run[:2], {"corkage.batch_size": job.run[2]})


def deliver(jobs: list[Job], outcomes: Sequence[object]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.answer.done():
            continue
        if isinstance(outcome, Exception):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(outcome)
