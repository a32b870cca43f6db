"""SavedModels and TFLite files. In those with several signatures, all but the default give 100 more."""

import numpy as np
import pytest

from harness.calls import BOTH_PROTOCOLS, flat_json, refusal
from harness.handlers import graph, model_node
from harness.server import ROOT, Server, write_config
from harness.tfs import call_predict, post_predict, predict_request

DATA = ROOT / "tests/data"
X = np.array([[1, 2, 3, 4]], "f")
PRODUCT = X @ np.arange(12, dtype="f").reshape(4, 3)


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "workers"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("signatures")
    config = {
        name: {"base_path": DATA / name} for name in ("signatures", "signatures.tflite", "linear.tflite", "defaults")
    }
    config["graph"] = {"base_path": graph(folder, "x", "y", model_node("n", "defaults", "x:x", "y:y"))}
    with Server("--config_path", write_config(folder / "config.json", config), "--workers", request.param) as server:
        yield server


def by_rest(server, model, signature):
    return np.array(post_predict(server, model, {"inputs": {"x": X.tolist()}, "signature_name": signature})["outputs"])


def by_grpc(server, model, signature):
    request = predict_request(model, {"x": X})
    request.model_spec.signature_name = signature
    return call_predict(server, request).popitem()[1]


@pytest.mark.parametrize("call", [by_rest, by_grpc])
@pytest.mark.parametrize("model", ["signatures", "signatures.tflite"])
def test_the_default_signature_answers_and_no_other_name_gets_its_answer(server, model, call):
    for name in ("", "serving_default"):
        assert call(server, model, name).tolist() == (PRODUCT + 1).tolist()
    for name, ending in (
        ("shifted", "export it as a model of its own"),
        ("servng_default", "Actual: 'servng_default'"),
    ):
        refused = refusal(call, server, model, name)
        assert refused.status == 400, refused.text
        assert refused.text.endswith(ending), refused.text
    assert server.runtime(model)["warnings"] == [
        "a request cannot choose among its signatures, and may not name added, shifted"
    ]


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_a_tflite_port_has_its_signatures_name_and_its_tensors(server, call):
    assert server.get("/v2/models/linear.tflite")["inputs"][0]["name"] == "serving_default_x:0"
    for name in ("x", "serving_default_x:0"):
        assert call(server, "linear.tflite", {name: X}, outputs=["y"])["y"].tolist() == (PRODUCT + 1).tolist()


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_an_input_with_a_default_is_offered_and_may_be_left_out(server, call):
    described = server.get("/v2/models/defaults")
    assert [[port["name"] for port in described[side]] for side in ("inputs", "outputs")] == [["offset", "x"], ["y"]]
    five = np.array(5, "f")
    for inputs, expected in [
        ({"x": X}, PRODUCT + 1),
        ({"x": X, "offset": five}, PRODUCT + 5),
        ({"offset": five}, 5),
    ] * 2:
        assert (call(server, "defaults", inputs)["y"] == expected).all()
    assert server.runtime("defaults")["verification"]["largest_difference"] == 0


def test_a_graph_need_not_feed_an_input_with_a_default(server):
    assert flat_json(server, "graph", {"x": X})["y"].tolist() == (PRODUCT + 1).tolist()
