import asyncio

import pytest

from corkage.errors import LoadError
from corkage.runtime.children.child import Child
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.process import Program


async def idle_child():
    return Child(Program(["-c", "import signal; signal.pause()"]))


def test_callers_share_one_start_and_a_dead_process_is_replaced():
    async def scenario():
        supervised = Supervised("a test", idle_child)
        first, same = await asyncio.gather(supervised.keep_running(), supervised.running())
        first.kill("was told to")
        await first.ended
        second = await supervised.running()
        assert (first is same, second is first, second.is_alive, supervised.starts) == (True, False, True, 2)
        await supervised.stop()
        assert (second.ended.done(), supervised.alive) == (True, None)

    asyncio.run(scenario())


def test_callers_share_the_error_of_a_start_that_fails():
    async def refuse():
        raise LoadError("broken")

    async def scenario():
        supervised = Supervised("a test", refuse)
        errors = await asyncio.gather(*(supervised.running() for _ in range(3)), return_exceptions=True)
        assert (list(map(str, errors)), supervised.starts) == (["broken"] * 3, 1)

    asyncio.run(scenario())


def test_stopping_ends_a_start_that_hangs_and_tells_its_caller():
    async def scenario():
        began = asyncio.Event()

        async def hang():
            began.set()
            await asyncio.Event().wait()

        supervised = Supervised("a test", hang)
        caller = asyncio.create_task(supervised.running())
        await began.wait()
        await supervised.stop()
        with pytest.raises(LoadError, match="stopped"):
            await caller

    asyncio.run(scenario())
