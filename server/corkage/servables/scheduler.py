"""Runs requests on a servable's slots: a bounded queue from which each free slot pulls the next batch."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from corkage.config.model_settings import DynamicBatching
from corkage.errors import InvalidRequest, Overloaded, brief
from corkage.servables.batching import count_rows, merge_rows, split_rows
from corkage.servables.interface import Parameters
from corkage.servables.waiting import LEAST_URGENT, Job, enqueue, next_batch
from corkage.tensors.tensor import Tensor

Runner = Callable[[Sequence[Tensor], Parameters], list[Tensor]]
Outcome = list[Tensor] | Exception

# A slot borrows a thread only while it has work, so idle models cost none. Slots bound the count, not the pool.
BLOCKING_WORK = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="slot")


class Scheduler:
    def __init__(self, runners: Sequence[Runner], max_queue_size: int, batching: DynamicBatching | None) -> None:
        self._max_queue_size, self._batching = max_queue_size, batching
        self._delays = bool(batching and batching.max_queue_delay_microseconds)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()
        # Only the event loop takes from this. It is a stack, so that a light load keeps one slot warm.
        self._idle = list(reversed(runners))
        self._not_running = len(runners)
        self._turn_is_booked = False

    async def run(
        self, inputs: Sequence[Tensor], parameters: Parameters, *, is_quick: bool = False, group: Hashable = None
    ) -> list[Tensor]:
        """A quick request may run on the event loop itself. Requests share a batch only within one group."""
        loop = asyncio.get_running_loop()
        job = Job(inputs, parameters, loop.create_future(), time.monotonic(), is_quick and not self._delays)
        if self._batching:
            job.rows = count_rows(inputs, self._batching.max_batch_size)
            job.key = (group, *[tensor.shape[1:] for tensor in inputs])
        timeout = 0
        if parameters:
            job.priority, timeout = _count(parameters, "priority") or LEAST_URGENT, _count(parameters, "timeout")
        self._admit(job)
        expiry = loop.call_later(timeout / 1e6, self._expire, job, timeout) if timeout else None
        try:
            return await job.answer
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            if expiry:
                expiry.cancel()

    def _admit(self, job: Job) -> None:
        with self._lock:
            # A job that a free slot is about to pull is not waiting.
            if len(self._waiting) - self._not_running >= self._max_queue_size:
                raise Overloaded(
                    f"Exceeds maximum queue size - {self._max_queue_size} requests are waiting (max_queue_size)"
                )
            enqueue(self._waiting, job)
            if self._delays:
                self._changed.notify()
            if not self._idle or (job.is_quick and self._turn_is_booked):
                return
            runner = self._idle.pop()
        if job.is_quick:
            # Not at once: the loop first decodes all requests that arrived together. They can then share a batch, and
            # doing each stage for all of them keeps its code in the processor's caches, which nearly doubles the rate.
            self._turn_is_booked = True
            job.answer.get_loop().call_soon(self._work_on_loop, runner)
        else:
            BLOCKING_WORK.submit(self._work, runner)

    def _work_on_loop(self, runner: Runner) -> None:
        self._turn_is_booked = False
        with self._lock:
            all_quick = all([job.is_quick for job in self._waiting])  # noqa: C419
        if not all_quick:
            BLOCKING_WORK.submit(self._work, runner)
            return
        while jobs := self._pull(runner):
            _deliver(jobs, self._run_batch(runner, jobs))

    def _withdraw(self, job: Job) -> bool:
        with self._lock:
            try:
                self._waiting.remove(job)
            except ValueError:
                return False
        return True

    def _expire(self, job: Job, timeout: int) -> None:
        if self._withdraw(job):
            _deliver([job], [Overloaded(f"Request timeout expired - it waited {timeout} microseconds in the queue")])

    def _work(self, runner: Runner) -> None:
        while jobs := self._pull(runner):
            jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, self._run_batch(runner, jobs))

    def _run_batch(self, runner: Runner, jobs: list[Job]) -> Sequence[Outcome]:
        outcomes = self._execute(runner, jobs)
        with self._lock:
            self._not_running += 1
        return outcomes

    def _pull(self, runner: Runner) -> list[Job]:
        with self._lock:
            while self._waiting:
                count, wait = next_batch(self._waiting, self._batching, time.monotonic()) if self._batching else (1, 0)
                if not wait:
                    self._not_running -= 1
                    return [self._waiting.popleft() for _ in range(count)]
                self._changed.wait(wait)
            self._idle.append(runner)
            return []

    def _execute(self, runner: Runner, jobs: list[Job]) -> Sequence[Outcome]:
        try:
            if len(jobs) == 1:
                return [runner(jobs[0].inputs, jobs[0].parameters)]
            rows = [job.rows for job in jobs]
            return split_rows(runner(merge_rows([job.inputs for job in jobs], sum(rows)), jobs[0].parameters), rows)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        # Any one of them may be at fault, so each gets a run of its own.
        return [self._execute(runner, [job])[0] if not job.answer.done() else [] for job in jobs]


def _deliver(jobs: list[Job], outcomes: Sequence[Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.answer.done():
            continue
        if isinstance(outcome, Exception):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(outcome)


def _count(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidRequest(f"Invalid parameter {key} - Expected: a whole number, 0 or more; Actual: {brief(value)}")
    return value
