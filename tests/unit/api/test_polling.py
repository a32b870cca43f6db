"""Polling with a clock that the test sets."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from corkage.api import polling


def share_polled(monkeypatch, gaps, *, has_spare_core=True):
    """Each gap is the time from a reply to the next request. This gives the share of the gaps that had polling."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def serve():
        watcher, polled = polling.Polling(has_spare_core=has_spare_core), 0
        for gap in gaps:
            watcher.note_idle()
            polled += watcher._is_polling
            clock.now += gap
            watcher.note_arrival()
            await asyncio.sleep(0)
            assert not watcher._is_polling
        return polled / len(gaps)

    return asyncio.run(serve())


@pytest.mark.parametrize(("has_spare_core", "expected"), [(True, pytest.approx(1, abs=0.02)), (False, 0)])
def test_a_client_in_a_loop_is_waited_for_despite_a_pause_now_and_then(monkeypatch, has_spare_core, expected):
    assert share_polled(monkeypatch, ([1e-4] * 49 + [0.01]) * 20, has_spare_core=has_spare_core) == expected


def test_thousands_of_independent_requests_a_second_are_not(monkeypatch):
    chance = random.Random(0)
    assert share_polled(monkeypatch, [chance.expovariate(2000) for _ in range(2000)]) < 0.01
