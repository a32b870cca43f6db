import asyncio
import threading
import weakref

import pytest

from corkage.runtime.turns import Turns, at_once
from harness.server import wait_until


def counting(steps):
    for _ in range(steps):
        yield
    return steps


def endless(begun):
    begun.set()
    while True:
        yield


def failing():
    yield
    raise KeyError("wine")


@pytest.mark.parametrize("steps", [0, 1, 1_000_000])
def test_work_gives_its_result_however_many_turns_it_takes(steps):
    assert at_once(counting(steps)) == asyncio.run(Turns().run(counting(steps))) == steps


def test_an_error_reaches_the_caller():
    with pytest.raises(KeyError, match="wine"):
        at_once(failing())
    with pytest.raises(KeyError, match="wine"):
        asyncio.run(Turns().run(failing()))


def test_a_small_job_passes_endless_ones_which_stop_without_their_callers():
    async def scene(turns):
        begun = [threading.Event() for _ in range(6)]
        jobs = [endless(each) for each in begun]
        callers = [asyncio.create_task(turns.run(job)) for job in jobs]
        await asyncio.to_thread(wait_until, lambda: all(each.is_set() for each in begun), "every job to have a turn")
        assert await turns.run(counting(3)) == 3
        for caller in callers:
            caller.cancel()
        return list(map(weakref.ref, jobs))

    jobs = asyncio.run(scene(turns := Turns()))
    wait_until(lambda: not any(job() for job in jobs), "the jobs to be dropped")
    assert asyncio.run(turns.run(counting(1))) == 1


def test_work_that_cannot_be_interrupted_holds_only_its_own_model_s_threads():
    released = threading.Event()

    def stuck():
        yield released.wait(60)

    async def scene():
        held = asyncio.gather(*map(Turns().run, [stuck() for _ in range(40)]))
        try:
            assert await asyncio.to_thread(int, "7") == await Turns().run(counting(7))
            assert not held.done()
        finally:
            released.set()
        await held

    asyncio.run(scene())
