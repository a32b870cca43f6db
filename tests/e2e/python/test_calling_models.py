"""A handler that takes `models` calls other servables through the server's own queues."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw, refusal, strings
from harness.handlers import graph, handler, model_node, python_node
from harness.server import ROOT, Server, wait_until, write_config

X = {"x": np.float32([[1, 2, 3, 4]])}
RELAY = "return models.infer(parameters['to'], {'x': inputs[0]}, parameters={'to': parameters.get('then', '')})"
SDK = """
import json, corkage_client
try:
    models.infer("add", [[1, 2]])
except corkage_client.InvalidRequest as error:
    refused = error.code
flower = [[5.1, 3.5, 1.4, 0.2]]
return {"report": json.dumps([
    models.infer("add", [[1, 2, 3, 4]])["y"].tolist(),
    [outputs["y"].tolist() for outputs in models.map("add", [[[n] * 4] for n in range(3)])],
    models.infer("versions", flower, version=1).model_version,
    models.classify("iris", flower, top_k=1)[0][0].label,
    models.infer_table("iris", [{"measurements": flower[0]}])[0]["species"],
    refused,
])}
"""
FAN_OUT = """
x = np.asarray(inputs[0])
answers = await asyncio.gather(*(models.infer("rows", x + step) for step in range(2)))
return {"y": answers[1]["y"], "rows": answers[0]["rows"]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, calling = tmp_path_factory.mktemp("calling"), {"signature": "inputs, parameters, models"}
    for version in (1, 2):
        models.adder(folder / f"versions/{version}/model.onnx", version)
        handler(folder / f"shadowed/{version}/model.py", "return models.infer('add', inputs[0])", **calling)
    handler(folder / "graph/node.py", "return {'y': models.infer('add', inputs[0])['y']}", **calling)
    looping = model_node("m", "relay", "x:x", "y:y")
    paths = {
        "add": models.adder(folder / "add.onnx"),
        "iris": ROOT / "examples/iris.onnx",
        "text": models.identity(folder / "text.onnx", "BYTES", [None]),
        "any_width": models.identity(folder / "any_width.onnx"),
        "relay": (relay := handler(folder / "relay/h.py", RELAY, **calling)),
        "other_relay": relay,
        "sdk": handler(folder / "sdk/h.py", SDK, **calling),
        "fan_out": handler(folder / "fan_out/h.py", FAN_OUT, keyword="async def", **calling),
        "steps": handler(folder / "steps/h.py", "for _ in range(2): yield models.infer('add', inputs[0])", **calling),
        "graph": graph(folder / "graph", "x", "y", python_node("node", "IN:x", "OUT:y")),
        "looping": graph(folder / "looping", "x", "y", looping),
    }
    (folder / "broken.onnx").write_text("no model")
    full_batches = {"max_batch_size": 8, "max_queue_delay_microseconds": 50_000_000}
    config = {name: {"base_path": path} for name, path in paths.items()} | {
        "rows": {
            "base_path": models.batch_reporter(folder / "rows.onnx"),
            "dynamic_batching": full_batches,
            "verify": "off",
        },
        "versions": {"base_path": "versions", "model_version_policy": {"all": {}}},
        "shadowed": {"base_path": "shadowed", "routing": {"shadow": 2}},
        "asleep": {"base_path": paths["add"], "load": "on_demand"},
        "asleep_relay": {"base_path": relay, "load": "on_demand"},
        "broken": {"base_path": "broken.onnx"},
    }
    flags = ["--metrics_enable", "--max_loaded_models", 1]
    with Server("--config_path", write_config(folder / "config.json", config), *flags) as running:
        yield running


def relayed(server, inputs=X, name="relay", **parameters):
    return grpc_raw(server, name, inputs, parameters=parameters)["y"]


def test_tensors_of_any_size_and_strings_go_there_and_back(server):
    for width in (1, 10_000, 1_000_000):
        x = np.random.default_rng(0).random((1, width), "f")
        assert np.array_equal(relayed(server, {"x": x}, to="any_width"), x)
    assert relayed(server, {"x": strings("żółć", "")}, to="text").tolist() == ["żółć".encode(), b""]
    assert server.metric("ovms_requests_success", name="any_width", interface="Handler", method="ModelInfer") == 3


def test_models_are_the_sdk(server):
    assert json.loads(grpc_raw(server, "sdk", X)["report"][0]) == [
        [[2, 3, 4, 5]],
        [[[1] * 4], [[2] * 4], [[3] * 4]],
        "1",
        "setosa",
        "setosa",
        "invalid_request",
    ]


def test_calls_from_different_callers_share_a_batch(server):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: grpc_raw(server, "fan_out", {"x": np.float32([[10 * n]])}), range(4)))
    assert [(answer["y"].item(), answer["rows"].item()) for answer in answers] == [(1, 8), (11, 8), (21, 8), (31, 8)]


def test_graphs_and_other_handlers_call_and_are_called(server):
    assert relayed(server, to="graph").tolist() == [[2, 3, 4, 5]]
    assert relayed(server, to="other_relay", then="add").tolist() == [[2, 3, 4, 5]]
    document = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    events = server.http.post("/v2/models/steps/infer_stream", json=document).text
    assert events.count('"data":[2.0,3.0,4.0,5.0]') == 2


def test_a_model_that_sleeps_is_loaded_even_beyond_the_limit(server):
    assert relayed(server, name="asleep_relay", to="asleep").tolist() == [[2, 3, 4, 5]]
    # Had it waited in vain for room, a warning would say so.
    assert server.complaints("asleep") == []


@pytest.mark.parametrize(
    ("parameters", "status", "text"),
    [
        ({"to": "relay"}, 500, "Calls form a cycle - 'relay' calls 'relay'"),
        ({"to": "other_relay", "then": "relay"}, 500, "Calls form a cycle - 'other_relay' calls 'relay'"),
        ({"to": "looping"}, 500, "Calls form a cycle - 'relay' calls 'looping'"),
        ({"to": "missing"}, 500, "NotFound: Model with requested name is not found"),
        ({"to": "text"}, 500, "Expected: BYTES; Actual: FP32; input name: x; model: text"),
        ({"to": "broken"}, 503, "A model that the Python code calls is unavailable - «Unavailable: Model with"),
    ],
)
def test_what_the_handler_does_not_catch(server, parameters, status, text):
    refused = refusal(relayed, server, **parameters)
    assert (refused.status, text in server.log) == (status, True), refused
    assert relayed(server, to="add").tolist() == [[2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("wrapper", "execute", "keyword"),
    [
        ("lambda *given, **named: inner(*given, **named)", "return await models.infer('add', inputs[0])", "async def"),
        ("lambda self, inputs: inner(self, inputs, models=1)", "return {'y': inputs[0] + np.float32(models)}", "def"),
    ],
    ids=["around async code", "with its own models"],
)
def test_a_decorated_execute(unpolled, tmp_path, wrapper, execute, keyword):
    decorator = f"@lambda inner: __import__('functools').wraps(inner)({wrapper})"
    path = handler(tmp_path / "h.py", execute, decorator, "inputs, models", keyword)
    unpolled.serve(decorated={"base_path": path}, add={"base_path": models.adder(tmp_path / "add.onnx")})
    assert grpc_raw(unpolled.server, "decorated", X)["y"].tolist() == [[2, 3, 4, 5]]


def test_a_shadow_cannot_call_models_and_says_so(server):
    assert grpc_raw(server, "shadowed", X)["y"].tolist() == [[2, 3, 4, 5]]
    failure = wait_until(lambda: server.runtime("shadowed")["shadow"].get("last_failure"))
    assert "Forbidden" in failure
    assert "cannot call models while it is a shadow" in server.log
