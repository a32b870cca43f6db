"""Handlers whose `execute` is async have many calls under way in one process."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from harness.calls import Refused, grpc_raw, grpc_request, refusal
from harness.handlers import Stream, handler
from harness.server import Server, wait_until, write_config

GATHERING = """
async def initialize(self, kwargs):
    self.all_here, self.loop = asyncio.Barrier(8), asyncio.get_running_loop()

async def finalize(self):
    Path(__file__).with_name("finalized").write_text(str(self.loop is asyncio.get_running_loop()))
"""
ANY_ORDER = """
x = np.asarray(inputs[0])
await asyncio.sleep(x[0] % 7 / 1000)
if x[0] == -1: raise InvalidRequest("refused")
if x[0] == -2: raise asyncio.CancelledError
if x[0] == -3: os._exit(3)
if x[0] == -4: await asyncio.Event().wait()
if x[0] == -5: raise type("Panic", (BaseException,), {})
# The buffer is used again by the next call, as an engine's would be.
return {"y": np.add(x, 1, out=self.buffer[: len(x)])}
"""
BUFFER = "buffer = np.empty(2**20, np.int64)"
COUNTING = """
task = asyncio.current_task()
try:
    for number in range(inputs[0].item()):
        assert asyncio.current_task() is task
        await asyncio.sleep(0.001 if number < 3 else 1000)
        yield {"y": [number]}
finally:
    await asyncio.sleep(0)
    Path(__file__).with_name(f"closed-{inputs[0].item()}").touch()
"""
MOST_AT_ONCE = """
self.running += 1
self.most = max(self.most, self.running)
await asyncio.sleep(0.005)
self.running -= 1
return {"y": np.full(inputs[0].shape, self.most)}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("async")


@pytest.fixture(scope="module")
def server(folder):
    def entry(name, execute, members="", **settings):
        return name, {"base_path": handler(folder / name / "h.py", execute, members, keyword="async def"), **settings}

    counters = "running = most = 0\ndeclared_inputs = {'x': ('INT64', [-1])}"
    config = [
        entry("gathering", "await self.all_here.wait()\nreturn inputs", GATHERING),
        entry("any_order", ANY_ORDER, BUFFER),
        entry("limited", ANY_ORDER, BUFFER, timeout_seconds=0.2),
        entry("counting", COUNTING),
        entry("two", MOST_AT_ONCE, counters, nireq=2),
        entry("batched", MOST_AT_ONCE, counters, dynamic_batching={}),
    ]
    # A plain handler has always been free to run a loop of its own.
    own_loop = "return asyncio.run(asyncio.sleep(0, inputs))"
    config.append(("own_loop", {"base_path": handler(folder / "own_loop/h.py", own_loop)}))
    with Server("--config_path", write_config(folder / "config.json", dict(config))) as running:
        yield running
    assert (folder / "gathering/finalized").read_text() == "True"


def answers(server, name, arrays, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda x: next(iter(grpc_raw(server, name, {"x": x}).values())), arrays))


def test_calls_overlap_in_one_process(server):
    assert [y.item() for y in answers(server, "gathering", np.arange(8)[:, None])] == list(range(8))
    assert server.runtime("gathering")["properties"]["instances"] == 1


def test_each_caller_gets_its_own_answer_whatever_the_sizes_and_the_order(server):
    sizes = np.random.default_rng(0).choice([1, 3000, 5000, 70_000], 300)
    arrays = [np.full(size, number) for number, size in enumerate(sizes)]
    for x, y in zip(arrays, answers(server, "any_order", arrays, threads=48), strict=True):
        assert np.array_equal(y, x + 1)


@pytest.mark.parametrize(("name", "most"), [("two", 2), ("batched", 1)])
def test_nireq_and_batching_limit_the_calls_at_once(server, name, most):
    assert max(y.item() for y in answers(server, name, np.arange(64)[:, None])) == most


@pytest.mark.parametrize(
    ("name", "number", "status", "text"),
    [
        ("any_order", -1, 400, "refused"),
        ("any_order", -2, 500, "CancelledError"),
        ("any_order", -5, 500, "Panic"),
        ("any_order", -3, 500, "exit code 3"),
        ("limited", -4, 500, "did not answer within 0.2 s"),
    ],
)
def test_a_failure_is_answered_and_the_next_call_works(server, name, number, status, text):
    refused = refusal(grpc_raw, server, name, {"x": np.array([number])})
    assert (refused.status, text in refused.text) == (status, True), refused

    def works():
        try:
            return grpc_raw(server, name, {"x": np.array([1])})["y"].tolist() == [2]
        except Refused:
            # On a busy machine, even this call may take longer than the limit.
            assert name == "limited"
            return False

    wait_until(works)


def test_a_process_that_ends_amid_large_calls_leaves_no_shared_memory(unpolled, tmp_path):
    path = handler(tmp_path / "h.py", "os._exit(3)", keyword="async def")
    unpolled.serve(dying={"base_path": path})
    with ThreadPoolExecutor(8) as pool:
        refused = pool.map(lambda x: refusal(grpc_raw, unpolled.server, "dying", {"x": x}), np.zeros((8, 2**19)))
        assert {each.status for each in refused} == {500}
    unpolled.serve()

    def segments():
        with suppress(FileNotFoundError):
            return [
                each
                for each in Path(f"/proc/{unpolled.server.process.pid}/fd").iterdir()
                if "memfd" in os.readlink(each)
            ]

    wait_until(lambda: segments() == [], "the segments to be closed", 10)


def test_an_async_generator_streams_and_is_closed_when_its_client_leaves(server, folder):
    with Stream(server) as stream:
        stream.send(grpc_request("counting", {"x": np.array([3])}))
        assert [outputs["y"] for outputs, *_ in stream.rest()] == [[0], [1], [2]]
    with Stream(server) as stream:
        stream.send(grpc_request("counting", {"x": np.array([10**9])}))
        assert [stream.next()[0]["y"] for _ in range(3)] == [[0], [1], [2]]
    wait_until((folder / f"counting/closed-{10**9}").exists)
    # The server has dealt with the closed call by the time that it has answered another.
    with Stream(server) as stream:
        stream.send(grpc_request("counting", {"x": np.array([1])}))
        assert len(stream.rest()) == 1
    assert server.complaints("counting") == []


def test_a_plain_handler_runs_outside_any_loop(server):
    assert grpc_raw(server, "own_loop", {"x": np.array([5])})["x"].tolist() == [5]
