"""An async handler's call is cancelled when its client leaves, and so frees its place."""

import numpy as np
import pytest

from harness.calls import grpc_raw, grpc_request, read_grpc
from harness.handlers import handler
from harness.server import Server, wait_until, write_config

# A negative number hangs. Each call leaves files that tell how far it came.
HANGING = """
x = np.asarray(inputs[0])
name = "_".join(map(str, x.tolist()))
Path(__file__).with_name(f"began {name}").touch()
try:
    if x.min() < 0:
        await asyncio.Event().wait()
except asyncio.CancelledError:
    Path(__file__).with_name(f"cancelled {name}").touch()
    if x.min() == -50:
        return {"y": x * 0}
    raise
return {"y": x + 1}
"""
DECLARED = "declared_inputs = {'x': ('INT64', [-1])}"
ASKING = "return dict(await models.infer('hanging', {'x': inputs[0]}))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("leaving")


@pytest.fixture(scope="module")
def server(folder):
    def entry(name, execute=HANGING, signature="inputs"):
        return {"base_path": handler(folder / name / "h.py", execute, DECLARED, signature, "async def")}

    in_pairs = {"dynamic_batching": {"max_batch_size": 2, "max_queue_delay_microseconds": 50_000_000}}
    config = {
        "hanging": entry("hanging"),
        "paired": entry("paired") | in_pairs,
        "asking": entry("asking", ASKING, "inputs, models"),
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running
        assert [running.runtime(name)["properties"]["restarts"] for name in config] == [0, 0, 0]
        assert "failed" not in running.log


def start(server, name, number):
    return server.stub.ModelInfer.future(grpc_request(name, {"x": np.array([number])}), timeout=60)


def start_pair(server, folder, first, second):
    calls = [start(server, "paired", number) for number in (first, second)]
    wait_until(lambda: any((folder / f"paired/began {a}_{b}").exists() for a, b in [(first, second), (second, first)]))
    return calls


def test_hung_calls_in_every_place_are_cancelled_and_the_next_is_answered(server, folder):
    numbers = range(-32, 0)
    calls = [start(server, "hanging", number) for number in numbers]
    wait_until(lambda: all((folder / f"hanging/began {number}").exists() for number in numbers))
    for call in calls:
        call.cancel()
    assert grpc_raw(server, "hanging", {"x": np.array([1])})["y"].tolist() == [2]
    wait_until(lambda: all((folder / f"hanging/cancelled {number}").exists() for number in numbers))


def test_what_a_cancelled_call_has_asked_of_another_model_is_cancelled_too(server, folder):
    call = start(server, "asking", -40)
    wait_until((folder / "hanging/began -40").exists)
    call.cancel()
    wait_until((folder / "hanging/cancelled -40").exists)
    assert grpc_raw(server, "asking", {"x": np.array([1])})["y"].tolist() == [2]


@pytest.mark.parametrize("number", [-1, -50], ids=["it raises", "it returns something"])
def test_a_batch_that_hangs_runs_again_without_the_client_that_has_left(server, folder, number):
    leaving, staying = start_pair(server, folder, number, 7)
    leaving.cancel()
    assert read_grpc(staying.result())["y"].tolist() == [8]


def test_a_batch_whose_clients_have_all_left_frees_its_place(server, folder):
    for call in start_pair(server, folder, -2, -3):
        call.cancel()
    assert [read_grpc(call.result())["y"].item() for call in start_pair(server, folder, 1, 2)] == [2, 3]
