"""A model whose rows mix, or may, answers each caller as if nobody else were there."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import grpc_raw
from harness.server import Server, write_config

ROWS, ANY = ("FP32", [None, 4]), ("FP32", [None, None])
MINE, THEIRS = np.float32([[1, 2, 3, 4]]), np.float32([[987654, 0, 0, 0]])
# Two requests make a batch, and one alone would wait until the test has timed out.
IN_PAIRS = {"max_batch_size": 2, "max_queue_delay_microseconds": 60_000_000}
CONSTANTS = {"w": np.eye(4, dtype=np.int8), "far": np.float32(500), "odd": [-1, 1009]}
BELOW_THE_MOST = [("ReduceMax", "x", "most", {"axes": [0]}), ("Sub", "most x", "y")]
# Each has its nodes, its answer to MINE alone, and what its warning says.
MIXING = {
    "maximum": (BELOW_THE_MOST, [0, 0, 0, 0], "depends on its neighbours"),
    "large neighbours": (
        [("ReduceMax", "x", "m", {"axes": [0]}), ("Sub", "m far", "d"), ("Relu", "d", "r"), ("Add", "x r", "y")],
        *(MINE[0], "depends on its neighbours"),
    ),
    "random": (
        [("RandomUniformLike", "x", "r"), ("Floor", "r", "n"), BELOW_THE_MOST[0], ("Add", "most n", "y")],
        *(MINE[0], "could not be checked, since the model has random operators"),
    ),
    "quantised": (
        [
            *(("DynamicQuantizeLinear", "x", "q scale offset"), ("MatMulInteger", "q w offset", "whole")),
            *(("Cast", "whole", "real", {"to": 1}), ("Mul", "real scale", "y")),
        ],
        *(MINE[0], "its DynamicQuantizeLinear scales a whole batch"),
    ),
}
ROUTES = {"auto": {}, "openvino": {"backend": "openvino"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("mixing"), {}

    def save(name, nodes, port=ROWS):
        return models.save_onnx(folder / f"{name}.onnx", nodes, {"x": port}, {"y": port}, CONSTANTS, opset=17)

    for name, (nodes, *_) in MIXING.items():
        config |= {f"{name} {route}": {"base_path": save(name, nodes)} | own for route, own in ROUTES.items()}
    quantised = ov.Core().read_model(folder / "quantised.onnx")
    config["quantised IR"] = {"base_path": models.save_ir(folder / "quantised.xml", quantised)}
    config |= {f"{name} warn": config[f"{name} auto"] | {"verify": "warn"} for name in ("maximum", "random")}
    config["apart"] = {"base_path": save("apart", [("Softmax", "x", "y", {"axis": 1})])}
    config["odd"] = {"base_path": save("odd", [("Reshape", "x odd", "y")], ANY)}
    (folder / "odd.json").write_text(json.dumps({"x": [list(range(1009))]}))
    config["odd with a request"] = config["odd"] | {"verify_inputs": ["odd.json"]}
    config = {name: settings | {"dynamic_batching": IN_PAIRS} for name, settings in config.items()}
    config["mean"] = {
        "base_path": save("mean", [("ReduceMean", "x", "m", {"axes": [1]}), ("Sub", "x m", "y")], ANY),
        "dynamic_batching": {"max_queue_delay_microseconds": 100_000, "padding": {"inputs": {"x": 0}, "trim": ["y"]}},
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


def together(server, name, *xs):
    with ThreadPoolExecutor() as pool:
        return [each["y"] for each in pool.map(lambda x: grpc_raw(server, name, {"x": x}), xs)]


def runs(server, name):
    return server.get(f"/v2/models/{name}/stats")["model_stats"][0]["execution_count"]


@pytest.mark.parametrize(
    ("name", "route"),
    [*((name, route) for name in MIXING for route in ROUTES), ("maximum", "warn"), ("quantised", "IR")],
)
def test_it_is_served_unbatched_and_says_why(server, name, route):
    model, (_, expected, reason) = f"{name} {route}", MIXING[name]
    warning = server.runtime(model)["warnings"][-1]
    assert warning.startswith("it runs without dynamic_batching, because")
    assert (reason if route != "IR" else "depends on its neighbours") in warning
    assert f"{model!r}: {warning}" in server.log
    np.testing.assert_allclose(together(server, model, MINE, THEIRS)[0], [expected], atol=0.02)
    assert runs(server, model) == 2


@pytest.mark.parametrize(("name", "width"), [("apart", 4), ("random warn", 4), ("odd with a request", 1009)])
def test_rows_share_a_batch_if_they_are_independent_or_the_owner_takes_the_risk(server, name, width):
    together(server, name, *np.ones((2, 1, width), "f"))
    assert runs(server, name) == 1


def test_a_model_that_takes_no_made_up_batch_asks_for_requests(server):
    assert "could not be checked, since it takes no batch" in server.runtime("odd")["warnings"][-1]


def test_padding_that_changes_answers_is_given_up_and_batches_are_kept(server):
    (warning,) = server.runtime("mean")["warnings"]
    assert warning.startswith("it runs without padding, because it changes the answers")
    assert together(server, "mean", np.float32([[4, 4]]), MINE)[0].tolist() == [[0, 0]]
    assert "dynamic_batching" in server.get("/v2/models/mean/config")
