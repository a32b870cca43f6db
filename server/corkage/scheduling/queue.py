"""The queue in front of a servable's slots."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from corkage.scheduling.batching import Size
from corkage.scheduling.members import Absences
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

LEAST_URGENT = 2**64


@dataclass(slots=True, eq=False)
class Job:
    """A request in the queue, a group of alike ones, or one part of a large request."""

    inputs: Sequence[Tensor]
    parameters: Parameters
    answer: asyncio.Future[Any]
    queued_at: float
    # Until this time it may wait for company, although a slot is free.
    due_at: float
    runs_inline: bool
    size: Size
    members: int = 1
    absences: Absences | None = None
    # 1 is the most urgent.
    priority: int = LEAST_URGENT
    # A trace shows when its batch started and ended, and how many rows it had.
    run: tuple[float, float, int] | None = None


def enqueue(waiting: deque[Job], job: Job) -> None:
    """Puts the job behind every job that is at least as urgent."""
    if not waiting or waiting[-1].priority <= job.priority:
        waiting.append(job)
    else:
        waiting.insert(next(index for index, other in enumerate(waiting) if other.priority > job.priority), job)


def take(waiting: deque[Job], positions: list[int]) -> list[Job]:
    """Removes the jobs at these ascending positions. The others keep their order."""
    front = [waiting.popleft() for _ in range(positions[-1] + 1)]
    if len(front) > len(positions):
        chosen = set(positions)
        waiting.extendleft(reversed([job for position, job in enumerate(front) if position not in chosen]))
    return [front[position] for position in positions]
