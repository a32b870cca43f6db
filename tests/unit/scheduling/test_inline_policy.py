import asyncio
import threading

import numpy as np
import pytest

from corkage import Tensor
from corkage.config.kind_settings import DynamicBatching
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.inline_policy import InlinePolicy
from corkage.scheduling.threaded import ThreadScheduler
from corkage.tensors.ports import Ports

ROW, ROWS = [Tensor("x", np.zeros((1, 4)))], [Tensor("x", np.zeros((900, 4)))]


def test_only_shapes_that_were_quick_run_inline_and_one_slow_run_of_them_ends_that():
    policy = InlinePolicy(cost_follows_shape=True, cores=2, slots=2)
    assert not policy.runs_in_a_turn(ROW)
    policy.note_run(ROW, 1e-5)
    policy.note_run(ROWS, 3)
    assert policy.runs_in_a_turn(ROW)
    assert not policy.runs_in_a_turn(ROWS)
    policy.note_run(ROW, 3)
    policy.note_run(ROW, 1e-5)
    assert not policy.runs_in_a_turn(ROW)


def test_a_model_whose_cost_may_follow_its_values_never_runs_inline():
    policy = InlinePolicy(cost_follows_shape=False, cores=2, slots=2)
    policy.note_run(ROW, 1e-5)
    assert not policy.runs_in_a_turn(ROW)


@pytest.mark.parametrize(("cores", "slots", "runs"), [(2, 2, 0), (2, 1, 10), (1, 2, 10)])
def test_a_slot_that_has_all_the_cores_may_take_longer(cores, slots, runs):
    policy = InlinePolicy(cost_follows_shape=True, cores=cores, slots=slots)
    policy.note_run(ROW, 0.00049)
    assert policy.runs_in_a_turn(ROW) == runs


def test_a_batch_of_quick_requests_goes_to_a_thread_until_such_a_batch_has_been_quick():
    policy, threads = InlinePolicy(cost_follows_shape=True, cores=2, slots=1), []

    def slot(inputs):
        threads.append(threading.current_thread())
        return list(inputs)

    async def where_it_runs():
        scheduler = ThreadScheduler(
            [slot], 1000, BatchPolicy(DynamicBatching(max_batch_size=900), Ports(), Ports()), policy
        )
        await scheduler.run(ROWS, {}, runs_inline=True, members=900)
        return "loop" if threads.pop() is threading.current_thread() else "thread"

    for inputs, seconds, expected in [(ROW, 0.0005, "thread"), (ROWS, 0.002, "loop"), (ROWS, 0.02, "thread")]:
        policy.note_run(inputs, seconds)
        assert asyncio.run(where_it_runs()) == expected


def test_a_quick_batch_shows_that_fewer_rows_of_its_width_are_quick():
    """Under load a model runs only batches, and would otherwise never learn it."""
    policy = InlinePolicy(cost_follows_shape=True, cores=2, slots=1)
    policy.note_run(ROWS, 0.0005)
    assert policy.runs_in_a_turn(ROW)
    assert not any(policy.runs_in_a_turn([Tensor("x", np.zeros(shape))]) for shape in [(901, 4), (1, 5)])
