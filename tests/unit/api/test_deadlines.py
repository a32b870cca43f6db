"""When calls are ended, with a clock that the test sets."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from corkage.api.transport.grpc import deadlines


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, call_later=Mock())
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(deadlines, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


@pytest.mark.parametrize(("timeout", "seconds"), [(b"50m", 0.045), (b"1S", 0.9), (b"1M", 59.9)])
def test_a_call_ends_a_tenth_early_but_no_more_than_a_tenth_of_a_second(clock, timeout, seconds):
    deadlines.Deadlines().watch("a", Mock(), timeout)
    assert clock.call_later.call_args.args[0] == pytest.approx(seconds)


@pytest.mark.parametrize(("count", "ended"), [(10, 1), (100, 100)])
def test_in_a_crowd_those_of_the_same_connection_that_would_soon_follow_end_too(clock, count, ended):
    watcher, crowd, patient, elsewhere = deadlines.Deadlines(), [Mock() for _ in range(count)], Mock(), Mock()
    for place, end in enumerate(crowd):
        clock.now = place * 1e-4
        watcher.watch("a", end, b"50m")
    watcher.watch("a", patient, b"1S")
    watcher.watch("b", elsewhere, b"50m")
    clock.now, fire, *arguments = clock.call_later.call_args_list[0].args
    fire(*arguments)
    assert (sum(end.call_count for end in crowd), patient.called, elsewhere.called) == (ended, False, False)


@pytest.mark.parametrize(("reset_after", "seconds"), [(0.001, 0.045), (0.044, 0.025)])
def test_calls_end_earlier_once_the_server_has_often_been_too_late(clock, reset_after, seconds):
    watcher = deadlines.Deadlines()
    for _ in range(40):
        watcher.watch("a", end := Mock(), b"50m")
        clock.now += reset_after
        watcher.note_reset("a", end)
        watcher.forget("a", end)
    watcher.watch("a", Mock(), b"50m")
    assert clock.call_later.call_args.args[0] == pytest.approx(seconds)
