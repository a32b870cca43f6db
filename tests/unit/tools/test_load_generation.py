import asyncio

from corkage.tools.benchmarking.load_generation import with_concurrency


def test_a_step_whose_time_is_over_at_once_still_has_figures():
    result = asyncio.run(with_concurrency(lambda: asyncio.sleep(0), clients=3, seconds=0))
    assert (result["requests"], result["p99_ms"] > 0) == (3, True)
