"""A bounded queue in front of a servable's slots, from which each free slot pulls the next batch."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from corkage.config.model_settings import DynamicBatching
from corkage.errors import QueueFull, QueueTimeout
from corkage.scheduling.batching import count_rows
from corkage.scheduling.queue import LEAST_URGENT, Job, enqueue, next_batch
from corkage.telemetry import traces
from corkage.telemetry.counters import Counters
from corkage.tensors.parameters import SCHEDULING_KEYS, Parameters, is_whole_number
from corkage.tensors.tensor import Tensor

Slot = TypeVar("Slot")


class Scheduler(ABC, Generic[Slot]):
    """Owns the queue, its limits and its counts. A subclass says whether a slot works on a thread or in a task."""

    def __init__(self, slots: Sequence[Slot], max_queue_size: int, batching: DynamicBatching | None) -> None:
        self._max_queue_size, self._batching = max_queue_size, batching
        self._delays = bool(batching and batching.max_queue_delay_microseconds)
        self._most_rows = batching.max_batch_size if batching and batching.refuses_more_rows else None
        self._counters = Counters()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: deque[Job] = deque()
        # Only the event loop takes from this. It is a stack, so that a light load keeps one slot warm.
        self._idle = list(reversed(slots))
        self._not_running = self._slot_count = len(slots)

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        counters.sources.add(self)

    def gauges(self) -> dict[str, int]:
        return {"waiting": len(self._waiting), "running": self._slot_count - self._not_running}

    async def run(
        self, inputs: Sequence[Tensor], parameters: Parameters, group: Hashable = None, runs_inline: bool = False
    ) -> Any:
        """What the slot gave. Only requests of the same group share a batch."""
        # The loop is kept, since asking for the running one is a system call.
        loop = self._loop = self._loop or asyncio.get_running_loop()
        timeout = 0
        job = Job(inputs, parameters, loop.create_future(), time.monotonic(), runs_inline and not self._delays)
        if self._batching:
            job.rows, job.key = count_rows(inputs, self._most_rows), (group, *map(_row_shape, inputs))
        if parameters:
            job.priority, timeout = [
                each if is_whole_number(each) else 0 for each in map(parameters.get, SCHEDULING_KEYS)
            ]
            job.priority = job.priority or LEAST_URGENT
        with self._lock:
            # A job that a free slot is about to pull is not waiting.
            if len(self._waiting) - self._not_running >= self._max_queue_size:
                raise QueueFull(
                    f"Exceeds maximum queue size - {self._max_queue_size} requests are waiting (max_queue_size)"
                )
            enqueue(self._waiting, job)
        self._wake_for(job)
        expiry = loop.call_later(timeout / 1e6, self._expire, job, timeout) if timeout else None
        try:
            return await job.answer
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            if expiry:
                expiry.cancel()
            if tracer := traces.CURRENT_TRACER.get():
                _trace(tracer, job)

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
        count, wait = next_batch(self._waiting, self._batching, time.monotonic()) if self._batching else (1, 0)
        if wait:
            return wait
        self._not_running -= 1
        return [self._waiting.popleft() for _ in range(count)]

    def _ran(self, jobs: list[Job], started: float) -> None:
        ended, rows = time.monotonic(), sum([job.rows for job in jobs])
        run = started, ended, rows
        for job in jobs:
            job.run = run
        with self._lock:
            self._counters.count_run([started - job.queued_at for job in jobs], rows=rows, took=ended - started)
            self._not_running += 1

    def _withdraw(self, job: Job) -> bool:
        with self._lock:
            try:
                self._waiting.remove(job)
            except ValueError:
                return False
        return True

    def _expire(self, job: Job, timeout: int) -> None:
        if self._withdraw(job):
            deliver([job], [QueueTimeout(f"Request timeout expired - it waited {timeout} microseconds in the queue")])


def _row_shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape[1:]


def _trace(tracer: traces.Tracer, job: Job) -> None:
    tracer.past_span("queue", job.queued_at, job.run[0] if job.run else time.monotonic())
    if job.run:
        tracer.past_span("inference", *job.run[:2], {"corkage.batch_size": job.run[2]})


def deliver(jobs: list[Job], outcomes: Sequence[object]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.answer.done():
            continue
        if isinstance(outcome, Exception):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(outcome)
