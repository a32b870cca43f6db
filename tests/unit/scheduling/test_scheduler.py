"""The scheduler with slots that the test holds and releases."""

import asyncio
import gc
import queue
import threading
import weakref

import numpy as np
import pytest

from corkage import Tensor
from corkage.config.kind_settings import DynamicBatching
from corkage.errors import InferenceFailed, Overloaded
from corkage.scheduling.asynchronous import TaskScheduler
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.members import Apart
from corkage.scheduling.threaded import ThreadScheduler
from corkage.tensors.ports import Ports


class HeldSlots:
    """Each run tells its values, waits to be released, and gives back its input. A negative value fails it."""

    def __init__(self, kind, count=1, max_queue_size=100, **batching):
        self._started, self._released = queue.Queue(), threading.Semaphore(0)
        self.scheduler = kind(
            [self._run if kind is ThreadScheduler else self._await] * count,
            max_queue_size,
            BatchPolicy(DynamicBatching(**batching), Ports(), Ports()) if batching else None,
        )

    async def _await(self, inputs, *_):
        return await asyncio.to_thread(self._run, inputs)

    def _run(self, inputs):
        self._started.put(inputs[0].array[:, 0].tolist())
        assert self._released.acquire(timeout=30)
        if inputs[0].array.min() < 0:
            raise InferenceFailed("negative")
        return list(inputs)

    async def submit(self, *values, width=1, **parameters):
        tensor = Tensor("x", np.array([[value] * width for value in values]))
        task = asyncio.create_task(self.scheduler.run([tensor], parameters))
        await asyncio.sleep(0)
        return task

    async def started(self):
        return await asyncio.to_thread(self._started.get, timeout=30)

    async def next_run(self):
        """Releases one run, and gives the one that takes its place."""
        self._released.release()
        return await self.started()

    async def finish(self, *tasks):
        """Releases every run from now on, and gives the runs that had not been seen yet."""
        self._released.release(1000)
        await asyncio.gather(*tasks, return_exceptions=True)
        return list(self._started.queue)


@pytest.fixture(params=[ThreadScheduler, TaskScheduler])
def kind(request):
    return request.param


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_as_many_run_at_once_as_there_are_slots_and_the_queue_is_bounded(kind):
    slots = HeldSlots(kind, 2, max_queue_size=1)
    accepted = [await slots.submit(value) for value in (1, 2, 3)]
    with pytest.raises(Overloaded, match="Exceeds maximum queue size"):
        await (await slots.submit(4))
    assert sorted([await slots.started(), await slots.started()]) == [[1], [2]]
    assert await slots.finish(*accepted) == [[3]]


@pytest.mark.anyio
async def test_a_free_slot_gathers_from_the_whole_queue_behind_the_oldest(kind):
    slots = HeldSlots(kind, max_batch_size=4)
    first = await slots.submit(0)
    assert await slots.started() == [0]
    tasks = [await slots.submit(1), await slots.submit(2, 3), await slots.submit(4, 5), await slots.submit(6)]
    tasks += [await slots.submit(7, width=2), await slots.submit(8)]
    assert await slots.finish(first, *tasks) == [[1, 2, 3, 6], [4, 5, 8], [7]]
    assert [task.result()[0].array[:, 0].tolist() for task in tasks] == [[1], [2, 3], [4, 5], [6], [7], [8]]


@pytest.mark.anyio
async def test_only_the_request_that_spoils_a_batch_fails(kind):
    slots = HeldSlots(kind, max_batch_size=3, max_queue_delay_microseconds=30_000_000)
    tasks = [await slots.submit(value) for value in (1, -2, 3)]
    assert await slots.finish(*tasks) == [[1, -2, 3], [1], [-2], [3]]
    assert [repr(task.exception()) for task in tasks] == ["None", "InferenceFailed('negative')", "None"]


@pytest.mark.anyio
async def test_work_whose_caller_left_or_whose_time_ran_out_is_dropped_and_frees_its_place(kind):
    slots = HeldSlots(kind, max_queue_size=2)
    running = await slots.submit(0)
    await slots.started()
    left, expired = await slots.submit(1), await slots.submit(2, timeout=1000)
    left.cancel()
    with pytest.raises(Overloaded, match="Request timeout expired"):
        await expired
    assert await slots.finish(running, await slots.submit(3), await slots.submit(4)) == [[3], [4]]


@pytest.mark.anyio
async def test_priority_then_arrival(kind):
    slots = HeldSlots(kind)
    tasks = [await slots.submit(0)]
    await slots.started()
    tasks += [await slots.submit(value, priority=level) for value, level in enumerate([0, 2, 1, 2], 1)]
    assert await slots.finish(*tasks) == [[3], [2], [4], [1]]


@pytest.mark.anyio
async def test_a_request_waits_out_its_delay_for_company_of_its_own_shape(kind):
    slots = HeldSlots(kind, max_batch_size=2, max_queue_delay_microseconds=30_000_000)
    tasks = [await slots.submit(value, width=1 + value % 2) for value in range(4)]
    assert await slots.finish(*tasks) == [[0, 2], [1, 3]]


@pytest.mark.anyio
async def test_a_delay_ends_even_if_no_company_comes(kind):
    slots = HeldSlots(kind, max_queue_delay_microseconds=1000)
    assert await slots.finish(await slots.submit(1), await slots.submit(2, width=2)) == [[1], [2]]


@pytest.mark.anyio
async def test_a_large_request_runs_in_parts_and_lets_others_in_between(kind):
    slots = HeldSlots(kind, max_queue_size=2, max_batch_size=2)
    large = await slots.submit(*range(9))
    assert await slots.started() == [0, 1]
    small = await slots.submit(20, width=2)
    assert await slots.finish(large, small) == [[20], [2, 3], [4, 5], [6, 7], [8]]
    assert large.result()[0].array[:, 0].tolist() == list(range(9))


@pytest.mark.anyio
async def test_parts_wait_for_no_delay_and_no_room_once_the_first_is_in(kind):
    slots = HeldSlots(kind, max_queue_size=1, max_batch_size=2, max_queue_delay_microseconds=60_000_000)
    admitted = await slots.submit(0, 1, 2)
    await slots.started()
    waiting = await slots.submit(3, 4, 5)
    with pytest.raises(Overloaded, match="Exceeds maximum queue size"):
        await (await slots.submit(6, 7, 8))
    assert await slots.finish(admitted, waiting) == [[3, 4], [2], [5]]


@pytest.mark.anyio
@pytest.mark.parametrize("count", [1, 2])
async def test_a_small_request_waits_for_one_run_however_many_large_ones_are_under_way(kind, count):
    slots = HeldSlots(kind, count, max_batch_size=1)
    large = [await slots.submit(*range(start, start + 20)) for start in (100, 200, 300)]
    firsts = {100, 200, 300}
    for _ in range(count):
        firsts -= set(await slots.started())
    while firsts:
        firsts -= set(await slots.next_run())
    # Every first part has to end, so that only later ones are left.
    for _ in range(2 * count):
        await slots.next_run()
    small = await slots.submit(7)
    assert await slots.next_run() == [7]
    await slots.finish(small, *large)
    assert [task.result()[0].array[-1, 0] for task in large] == [119, 219, 319]


@pytest.mark.anyio
async def test_a_part_that_fails_ends_its_request(kind):
    slots = HeldSlots(kind, max_batch_size=1)
    large = await slots.submit(-1, *range(1000))
    assert len(await slots.finish(large)) < 10
    assert repr(large.exception()) == "InferenceFailed('negative')"


@pytest.mark.anyio
async def test_a_group_that_comes_apart_keeps_no_outputs_alive():
    alive = []

    def slot(inputs):
        alive.append(weakref.ref(output := np.zeros(inputs[0].array.item())))
        return [Tensor("y", output)]

    gc.disable()
    try:
        try:
            await ThreadScheduler([slot], 10, None).run([Tensor("x", np.arange(1, 4))], {}, runs_inline=True, members=3)
        except Apart as apart:
            assert [outputs[0].shape for outputs in apart.outcomes] == [(1,), (2,), (3,)]
        assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()
