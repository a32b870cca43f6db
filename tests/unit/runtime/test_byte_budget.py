import pytest

from corkage.errors import TooManyBytes
from corkage.runtime.byte_budget import ByteBudget, ByteReservation


def test_a_request_and_its_parts_always_fit_alone_and_then_keep_others_out():
    budget = ByteBudget(100)
    with ByteReservation(budget) as first, ByteReservation(budget) as second:
        first.take(80)
        with first.part() as part:
            part.take(500)
            with pytest.raises(TooManyBytes, match="holds 580 bytes"):
                second.take(1)
        second.take(20)
        with pytest.raises(TooManyBytes):
            first.take(1)
        assert budget.held == 100
    assert budget.held == 0


def test_a_thread_that_outlives_its_request_leaks_nothing():
    with ByteReservation(budget := ByteBudget(100)) as memory:
        memory.take(10)
    memory.take(10)
    assert budget.held == 0
