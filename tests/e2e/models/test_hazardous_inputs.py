"""Inputs that fit the ports, and on which an engine by itself would crash, leak or go wrong afterwards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw, refusal
from harness.server import Server, write_config

ROUTES = {
    "openvino": {"backend": "openvino"},
    "streams": {"backend": "openvino", "plugin_config": {"NUM_STREAMS": 2}, "nireq": 3},
    "onnxruntime": {"backend": "onnxruntime"},
    "provider": {"backend": "onnxruntime", "target_device": "CPU"},
    # As in a container with one core.
    "one-thread": {"backend": "openvino", "plugin_config": {"INFERENCE_NUM_THREADS": 1}},
    "provider-one-thread": {
        "backend": "onnxruntime",
        "target_device": "CPU",
        "plugin_config": {"INFERENCE_NUM_THREADS": 1},
    },
}
FLOATS, INTEGERS, TABLE = ("FP32", [None, None]), ("INT32", [None]), {"table": np.float32([10, 20, 30, 40])}
IMAGE = ("FP32", [1, 1, None, None])
GRAPHS = {
    "pool": (
        [("Conv", "x w", "c"), ("MaxPool", "c", "y", {"kernel_shape": [2, 2]})],
        *({"x": IMAGE}, {"y": IMAGE}, {"w": np.ones((1, 1, 3, 3), "f")}),
    ),
    "product": ([("Relu", "a", "r"), ("MatMul", "r b", "y")], {"a": FLOATS, "b": FLOATS}, {"y": FLOATS}),
    "divide": ([("Div", "a b", "y")], {"a": INTEGERS, "b": INTEGERS}, {"y": INTEGERS}),
    "gather": ([("Gather", "table x", "y")], {"x": INTEGERS}, {"y": ("FP32", [None])}, TABLE),
    "gather_nd": ([("GatherND", "table x", "y")], {"x": ("INT64", [None, 1])}, {"y": ("FP32", [None])}, TABLE),
    "column": ([("Gather", "x first", "y", {"axis": 1})], {"x": FLOATS}, {"y": FLOATS}, {"first": [0]}),
    "append": ([("Concat", "a b", "y", {"axis": 1})], {"a": FLOATS, "b": FLOATS}, {"y": FLOATS}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hazards")
    paths = {name: models.save_onnx(folder / f"{name}.onnx", *graph) for name, graph in GRAPHS.items()}
    config = {
        f"{name}-{route}": {"base_path": path} | own for name, path in paths.items() for route, own in ROUTES.items()
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


def ones(*shape):
    return np.ones(shape, "f")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("model", "good", "expected", "bad"),
    [
        ("pool", {"x": ones(1, 1, 4, 4)}, [[[[9]]]], {"x": ones(1, 1, 1, 1)}),
        ("product", {"a": ones(1, 2), "b": ones(2, 1)}, [[2]], {"a": ones(5, 3), "b": ones(2, 2)}),
        ("divide", {"a": np.int32([7]), "b": np.int32([-1])}, [-7], {"a": np.int32([7]), "b": np.int32([0])}),
        ("divide", {"a": np.int32([6]), "b": np.int32([2])}, [3], {"a": np.int32([-(2**31)]), "b": np.int32([-1])}),
        ("append", {"a": ones(2, 1), "b": ones(2, 1)}, [[1, 1], [1, 1]], {"a": ones(0, 50), "b": ones(2, 1)}),
        ("column", {"x": 7 * ones(2, 3)}, [[7], [7]], {"x": ones(2, 0)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_request_changes_no_other_answer(server, route, model, good, expected, bad):
    def call(index):
        if index % 5 == 2:
            assert refusal(grpc_raw, server, f"{model}-{route}", bad).status == 400
        else:
            assert grpc_raw(server, f"{model}-{route}", good)["y"].tolist() == expected

    list(map(call, range(5)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(20)))


@pytest.mark.parametrize("route", ["openvino", "onnxruntime"])
def test_an_index_past_its_table(server, route):
    for model, shape, dtype in (("gather", [-1], np.int32), ("gather_nd", [-1, 1], np.int64)):
        assert grpc_raw(server, f"{model}-{route}", {"x": np.array([3, -4], dtype).reshape(shape)})["y"].tolist() == [
            40,
            10,
        ]
        for index in (4, -5, 2**30):
            assert (
                refusal(grpc_raw, server, f"{model}-{route}", {"x": np.array([index], dtype).reshape(shape)}).status
                == 400
            )


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_past_may_be_appended_to(server, route):
    assert grpc_raw(server, f"append-{route}", {"a": ones(1, 0), "b": ones(1, 2)})["y"].tolist() == [[1, 1]]
