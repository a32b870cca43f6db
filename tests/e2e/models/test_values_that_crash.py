"""Values on which an engine by itself ends the process. The model computes each, so no check of inputs can see it."""

from typing import NamedTuple

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw, refusal
from harness.server import Server, write_config

FAR = 2 * 10**9


class Case(NamedTuple):
    """Its nodes read n, which is a - b. So the warm-up, which sends ones, gives them zeros."""

    nodes: list
    constants: dict
    good: list
    answer: list
    bad: list
    datatype: str = "INT64"
    output: str = "FP32"
    routes: tuple = ("auto", "openvino", "provider")

    def call(self, server, name, n):
        a = np.array(n, {"INT64": np.int64, "INT32": np.int32, "FP32": np.float32}[self.datatype])
        return grpc_raw(server, name, {"a": a, "b": np.zeros_like(a)})["y"].tolist()


def body(nodes):
    return models.onnx_graph(nodes, {}, {nodes[-1][2]: ("INT64", None)})


TABLE, ONLY_ONNX_RUNTIME = {"t": np.float32([[1, 2], [3, 4]])}, ("auto",)
CASES = {
    "divisor": Case([("Div", "six n", "y")], {"six": [6]}, [2], [3], [[0]], output="INT64"),
    "remainder": Case([("Mod", "seven n", "y")], {"seven": [7]}, [4], [3], [[0]], output="INT64"),
    "lowest by minus one": Case(
        [("Div", "n minus", "y")], {"minus": np.int32(-1)}, [2], [-2], [[-(2**31)]], "INT32", "INT32"
    ),
    "divisor in a branch": Case(
        [
            ("Size", "n", "size"),
            ("Cast", "size", "yes", {"to": 9}),
            (
                "If",
                "yes",
                "y",
                {"then_branch": body([("Div", "six n", "q")]), "else_branch": body([("Neg", "n", "m")])},
            ),
        ],
        *({"six": [6]}, [2], [3], [[0]], "INT64", "INT64"),
    ),
    "divisor from a size": Case(
        [("Shape", "n", "s"), ("Sub", "s one", "d"), ("Div", "six d", "q"), ("Add", "n q", "y")],
        *({"six": [6], "one": [1]}, [1, 1, 1], [4, 4, 4], [[1]], "INT64", "INT64"),
    ),
    "step": Case(
        [("ReduceL1", "n", "s", {"keepdims": 0}), ("Range", "zero three s", "y")],
        *({"zero": 0, "three": 3}, [2], [0, 2], [[0]], "INT64", "INT64"),
    ),
    "coordinates": Case([("GatherND", "t n", "y")], TABLE, [[1, -2]], [3], [[[FAR, 0]], [[0, -FAR]], [[0, 2]]]),
    "elements": Case([("GatherElements", "t n", "y")], TABLE, [[1, -2]], [[3, 2]], [[[FAR, 0]], [[-FAR, 0]]]),
    "scattered elements": Case(
        [("ScatterElements", "t n u", "y")],
        *(TABLE | {"u": np.float32([[8, 9]])}, [[1, -2]], [[1, 9], [8, 4]], [[[FAR, 0]], [[-FAR, 0]]]),
    ),
    "scattered rows": Case(
        [("ScatterND", "t n u", "y")], TABLE | {"u": np.float32([[8, 9]])}, [[1]], [[1, 2], [8, 9]], [[[FAR]], [[-FAR]]]
    ),
    "sizes of a split": Case(
        [("Split", "t n", "y rest")], TABLE, [1, 1], [[1, 2]], [[FAR, 2 - FAR]], routes=ONLY_ONNX_RUNTIME
    ),
    "unpooling": Case(
        [("MaxUnpool", "v n", "y", {"kernel_shape": [2], "strides": [2]})],
        *({"v": np.float32([[[5, 6]]])}, [[[1, 2]]], [[[0, 5, 6, 0]]], [[[[FAR, 1]]], [[[4, 1]]]]),
        routes=ONLY_ONNX_RUNTIME,
    ),
    "grid": Case(
        [("GridSample", "v n", "y", {"padding_mode": "reflection"})],
        *({"v": np.full((1, 1, 2, 2), 7, "f")}, [[[[0, 0]]]], [[[[7]]]], [[[[[2e18, np.nan]]]]], "FP32"),
        routes=ONLY_ONNX_RUNTIME,
    ),
    "positions past their table": Case(
        [("Size", "n", "size"), ("Range", "zero size one", "p"), ("Gather", "t p", "y")],
        *(TABLE | {"zero": 0, "one": 1}, [5], [[1, 2]], [[5, 5, 5]]),
    ),
}
ROUTES = {
    "auto": {},
    "openvino": {"backend": "openvino"},
    "provider": {"backend": "onnxruntime", "target_device": "CPU"},
}
SERVED = [(name, route) for name, case in CASES.items() for route in case.routes]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    for name, case in CASES.items():
        inputs = dict.fromkeys(
            "ab", (case.datatype, [None, 2] if name == "coordinates" else [None] * np.ndim(case.good))
        )
        nodes = [("Sub", "a b", "n"), *case.nodes]
        models.save_onnx(folder / f"{name}.onnx", nodes, inputs, {"y": (case.output, None)}, case.constants)
    config = {f"{name} {route}": {"base_path": f"{name}.onnx"} | ROUTES[route] for name, route in SERVED}
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


@pytest.mark.parametrize(("name", "route"), SERVED)
def test_it_is_refused_and_the_next_request_is_answered(server, name, route):
    case, model = CASES[name], f"{name} {route}"
    for bad in case.bad:
        refused = refusal(case.call, server, model, bad)
        assert refused.status == 400, refused.text
        assert case.call(server, model, case.good) == case.answer


def test_the_refusal_names_the_operation_and_the_cause(server):
    assert refusal(CASES["divisor"].call, server, "divisor auto", [0]).text.endswith("Div divides an integer by zero")


def test_a_float_may_still_be_divided_by_zero(unpolled, tmp_path):
    port = ("FP32", [None])
    path = models.save_onnx(tmp_path / "m.onnx", [("Sub", "x x", "n"), ("Div", "x n", "y")], {"x": port}, {"y": port})
    unpolled.serve(m={"base_path": path})
    assert grpc_raw(unpolled.server, "m", {"x": np.float32([1])})["y"].tolist() == [np.inf]


def test_a_negative_column_of_a_scikit_learn_model(unpolled, tmp_path):
    nodes = [("ArrayFeatureExtractor", "t x", "y", {"domain": "ai.onnx.ml"})]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": ("INT64", [None])}, {"y": ("FP32", None)}, TABLE, opset=6)
    unpolled.serve(m={"base_path": path})
    assert refusal(grpc_raw, unpolled.server, "m", {"x": np.int64([-FAR])}).status == 400
    assert grpc_raw(unpolled.server, "m", {"x": np.int64([1])})["y"].tolist() == [[2], [4]]
