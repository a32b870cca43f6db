import cv2
import numpy as np
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS, EVERY_TRANSPORT, grpc_raw, head, post, refusal, strings
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import Server, write_config

SPLIT = {"demultiply_count": -1}
PIPELINES = [
    pipeline(
        "chain",
        node("a", "add", x="request.x"),
        node("b", "add", options={"version": 1}, x="a.y"),
        out="b.y",
        same="request.x",
    ),
    pipeline("fan", node("s", "copy3", options=SPLIT, x="request.x"), node("a", "add", x="s.y"), out="a.y"),
    pipeline(
        "three",
        node("s", "copy3", options={"demultiply_count": 3}, x="request.x"),
        node("a", "add", x="s.y"),
        out="a.y",
    ),
    pipeline("request", node("a", "add", x="request.x"), options={"demultiply_count": 0}, out="a.y"),
    pipeline("images", node("a", "image", x="request.x"), options=SPLIT, out="a.y"),
    pipeline(
        "nested",
        node("s", "copy3", options=SPLIT, x="request.x"),
        node("a", "add", x="s.y"),
        node("total", "total.py", options={"gather_from_node": "s", "params": {"times": "2"}, "instances": 2}, x="a.y"),
        options=SPLIT,
        out="total.y",
        each="a.y",
    ),
    pipeline("ragged", node("r", "ragged.py", x="request.x"), options=SPLIT, out="r.y"),
    pipeline("outer", node("inner", "chain", "out", x="request.x"), out="inner.out"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    remember = "def initialize(self, kwargs): self.times = int(kwargs['params']['times'])"
    handler(folder / "total.py", "return [Tensor('y', np.asarray(inputs[0]).sum(axis=0) * self.times)]", remember)
    handler(folder / "ragged.py", "return [Tensor('y', np.zeros(int(inputs[0][0])))]")
    config = {
        "add": {"base_path": models.adder(folder / "add.onnx"), "dynamic_batching": {}, "max_queue_size": 100},
        "copy3": {"base_path": models.identity(folder / "copy3.onnx", shape=[None, 1, 4])},
        "image": {"base_path": models.identity(folder / "image.onnx", "UINT8", [1, 2, 2, 3])},
    }
    path = write_config(folder / "config.json", config, pipeline_config_list=PIPELINES)
    with Server("--config_path", path) as running:
        yield running


def numbers(*shape):
    return np.arange(np.prod(shape), dtype="f").reshape(shape)


def shapes(server, name):
    metadata = server.get(f"/v2/models/{name}")
    return {port["name"]: (port["datatype"], port["shape"]) for port in metadata["inputs"] + metadata["outputs"]}


@pytest.mark.parametrize("call", EVERY_TRANSPORT)
def test_a_pipeline_is_called_like_a_model(server, call):
    x = numbers(2, 4)
    answer = call(server, "chain", {"x": x})
    assert (answer.version, answer["out"].tolist(), answer["same"].tolist()) == ("1", (x + 2).tolist(), x.tolist())
    assert call(server, "outer", {"x": x})["out"].tolist() == (x + 2).tolist()


def test_metadata_follows_splits_and_gathers(server):
    assert shapes(server, "chain") == dict.fromkeys(["x", "out", "same"], ("FP32", [-1, 4]))
    assert shapes(server, "three") == {"x": ("FP32", [-1, 1, 4]), "out": ("FP32", [3, -1, 4])}
    assert shapes(server, "request") == dict.fromkeys(["x", "out"], ("FP32", [-1, -1, 4]))
    assert shapes(server, "nested")["each"] == ("FP32", [-1, -1, -1, 4])


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
@pytest.mark.parametrize("name", ["fan", "request"])
@pytest.mark.parametrize("branches", [1, 3, 2000])
def test_branches_come_back_in_order(server, call, name, branches):
    x = numbers(branches, 1, 4)
    assert np.array_equal(call(server, name, {"x": x})["out"], x + 1)


def test_no_branches_end_the_request_as_in_ovms(server):
    x = numbers(0, 1, 4)
    assert refusal(grpc_raw, server, "fan", {"x": x}).status == "ABORTED"
    reply = post(server, "fan", {"inputs": [head("x", x) | {"data": []}]})
    assert (reply.status_code, reply.content) == (204, b"")


def test_nested_branches_gather_innermost_first(server):
    x = numbers(2, 3, 1, 4)
    answer = grpc_raw(server, "nested", {"x": x})
    assert np.array_equal(answer["each"], x + 1)
    assert np.array_equal(answer["out"], (x + 1).sum(axis=1) * 2)


def test_a_request_of_encoded_images_splits_into_one_for_each_branch(server):
    files = [cv2.imencode(".png", np.full((size, size, 3), size, np.uint8))[1].tobytes() for size in (3, 5)]
    y = grpc_raw(server, "images", {"x": strings(*files)})["out"]
    assert (y.shape, y[:, 0, 0, 0, 0].tolist()) == ((2, 1, 2, 2, 3), [3, 5])


@pytest.mark.parametrize(
    ("name", "x", "status", "expected"),
    [
        ("three", numbers(2, 1, 4), 400, "Expected: 3 rows"),
        ("request", np.array(1, "f"), 400, "Invalid shape to demultiply"),
        ("request", numbers(2, 1, 5), 400, "Expected: (-1,4); Actual: (1,5); input name: x; node: a"),
        ("request", numbers(10_001, 1, 4), 413, "at most 10000"),
        ("ragged", np.array([[1], [2]]), 400, "Invalid shape to gather"),
    ],
)
def test_what_cannot_be_split_or_stacked(server, name, x, status, expected):
    refused = refusal(grpc_raw, server, name, {"x": x})
    assert refused.status == status, refused
    assert expected in refused.text
