"""The queue in front of a servable's slots, and the rule that cuts it into batches. It uses no clock."""

import asyncio
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from corkage.config.model_settings import DynamicBatching
from corkage.scheduling.batching import merge_rows, split_rows
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

LEAST_URGENT = 2**64


@dataclass(slots=True, eq=False)
class Job:
    """A request in the queue."""

    inputs: Sequence[Tensor]
    parameters: Parameters
    answer: asyncio.Future[Any]
    queued_at: float
    runs_inline: bool = False
    rows: int = 1
    # Jobs merge only if their keys are equal.
    key: Hashable = None
    # 1 is the most urgent.
    priority: int = LEAST_URGENT
    # A trace shows when its batch started and ended, and how many rows it had.
    run: tuple[float, float, int] | None = None


class NextBatch(NamedTuple):
    jobs: int
    # Zero means that the batch runs now.
    wait_seconds: float


def enqueue(waiting: deque[Job], job: Job) -> None:
    """Puts the job behind every job that is at least as urgent."""
    if not waiting or waiting[-1].priority <= job.priority:
        waiting.append(job)
    else:
        waiting.insert(next(index for index, other in enumerate(waiting) if other.priority > job.priority), job)


def inputs_of(jobs: list[Job]) -> Sequence[Tensor]:
    return (
        jobs[0].inputs if len(jobs) == 1 else merge_rows([job.inputs for job in jobs], sum([job.rows for job in jobs]))
    )


def split_outputs(jobs: list[Job], outputs: Any) -> Sequence[object]:
    return [outputs] if len(jobs) == 1 else split_rows(outputs, [job.rows for job in jobs])


def next_batch(waiting: Iterable[Job], batching: DynamicBatching, now: float) -> NextBatch:
    """The jobs from the front of a non-empty queue that fit one batch. None is skipped to fill it."""
    others = iter(waiting)
    first = next(others)
    count, rows, oldest, most_rows = 1, first.rows, first.queued_at, batching.max_batch_size
    for job in others:
        if job.key != first.key or rows + job.rows > most_rows:
            return NextBatch(count, 0)
        count, rows, oldest = count + 1, rows + job.rows, min(oldest, job.queued_at)
    if rows >= most_rows:
        return NextBatch(count, 0)
    return NextBatch(count, max(0, oldest + batching.max_queue_delay_microseconds / 1e6 - now))
