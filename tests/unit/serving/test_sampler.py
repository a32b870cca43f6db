from types import SimpleNamespace

import numpy as np
import pytest

from corkage import Tensor
from corkage.serving import sampler
from corkage.serving.observers import Answered, Question


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(sampler, "time", clock := SimpleNamespace(now=0, monotonic=lambda: clock.now))
    return clock


def answered(values):
    return Answered(Question({}), [Tensor("x", values)], [Tensor("y", values)], 0)


def picks(own, *arrays):
    for values in arrays:
        own.observe(answered(np.float32(values)))
    return own.collect()


def new_sampler(note=lambda *_: None, workers=1, is_new=True, has_rows=False):
    return sampler.Sampler(0, note, workers, is_new=is_new, has_rows=has_rows)


def test_the_first_few_dozen_then_two_a_minute_and_whatever_is_new(clock):
    own, usual = new_sampler(), [[0.5, 0.25]]
    assert [each.is_urgent for each in picks(own, *[usual] * 100)] == [True] * 32
    later = []
    for clock.now in range(1, 301):
        later += picks(own, usual, usual)
    assert [each.is_urgent for each in later] == [False] * 10
    novel = [[[500.5, 0.25]], [[-0.5, 0.25]], [[0, 1]], [[0.5] * 9], [[np.nan, 0]]]
    assert len(picks(own, usual, *novel, *novel)) == len(novel)


def test_endless_novelty_is_picked_only_a_few_times_a_minute(clock):
    own, random, count = new_sampler(is_new=False), np.random.default_rng(0), 0
    for clock.now in range(600):
        count += len(picks(own, np.full((2 ** random.integers(8), 2), 4.0 ** random.integers(-30, 30))))
    assert 30 <= count <= 70


def test_workers_share_the_first_answers_and_a_flood_is_not_looked_at(clock):
    is_last = []
    own = new_sampler(lambda _, last: is_last.append(last), workers=4)
    assert len(picks(own, *[[1]] * 16)) == 8
    assert is_last.index(True) == 15


def test_only_a_copy_of_the_first_rows_of_a_large_request_is_kept(clock):
    own, rows = new_sampler(has_rows=True), np.ones((10_000, 4), "f")
    own.observe(answered(rows))
    rows[:] = 2
    ((_, kept, _),) = own.collect()
    assert [each.array.tolist() for each in (*kept.inputs, *kept.outputs)] == [[[1] * 4] * 8] * 2
    assert [each.answered.size for each in picks(new_sampler(), np.zeros(2**23 + 1))] == [0]
