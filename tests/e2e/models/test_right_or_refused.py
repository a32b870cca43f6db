"""Models on which an engine by itself gives wrong numbers. Each has a convolution, which draws it to OpenVINO."""

import numpy as np
import pytest

from harness import models
from harness.calls import Refused, grpc_raw, refusal
from harness.server import Server, write_config

SIDE = {"side": np.ones((1, 1, 1, 1), "f")}
ROWS, LINE, ANY = ("FP32", [None, None]), ("FP32", [1, 1, None]), ("FP32", None)
NAN = float("nan")


class Case:
    def __init__(self, nodes, port, x, y, constants=None, opset=17, output=ANY, before=None):
        self.graph, self.opset = (nodes, {"x": port}, {"y": output}, constants or {}), opset
        self.x, self.y, self.before = x, y, before

    def save(self, path):
        nodes, inputs, outputs, constants = self.graph
        image = ("FP32", [1, 1, 1, 1])
        nodes = [*nodes, ("Conv", "side one", "aside")]
        graph = nodes, inputs | {"side": image}, outputs | {"aside": image}, constants | {"one": SIDE["side"]}
        return models.save_onnx(path, *graph, opset=self.opset)

    def call(self, server, name):
        if self.before is not None:
            grpc_raw(server, name, SIDE | {"x": self.before})
        return grpc_raw(server, name, SIDE | {"x": self.x})["y"]


def floats(*rows):
    return np.array(rows, "f")


def loop_body(nodes, constants):
    """A body that carries `x` along as `carried`, and gives it back as `changed`."""
    inputs = {"turn": ("INT64", []), "go": ("BOOL", []), "carried": ("INT32", [None])}
    outputs = {"go_on": ("BOOL", []), "changed": ("INT32", [None])}
    return models.onnx_graph([("Identity", "go", "go_on"), *nodes], inputs, outputs, constants)


TAIL = ("Slice", "x start end axis", "tail")
TAIL_BOUNDS = {"start": [1], "end": [99], "axis": [-1]}
IDS, INT32S = ("INT64", [None]), ("INT32", [None])
CASES = {
    "a tensor that becomes empty": Case(
        [TAIL, ("Conv", "tail w", "y", {"pads": [2, 2]})],
        *(LINE, floats([[5]]), [[[0, 0]]], TAIL_BOUNDS | {"w": floats([[0, 0, 1]])}),
        before=floats([[1, 4096, 4096]]),
    ),
    "a sum of nothing": Case(
        [TAIL, ("ReduceSum", "tail second", "y")],
        *(ROWS, floats([5]), [[0]], TAIL_BOUNDS | {"second": [1]}),
        before=floats([1, 4096]),
    ),
    "the axes of ReduceL1": Case(
        [("ReduceL1", "x", "sum", {"axes": [1]}), ("Div", "x sum", "y")],
        *(ROWS, floats([1, 3], [2, 2]), [[0.25, 0.75], [0.5, 0.5]]),
    ),
    "the old Softmax": Case(
        [("Softmax", "x", "y", {"axis": 1})],
        ("FP32", [1, 2, 2]),
        np.zeros((1, 2, 2), "f"),
        [[[0.25] * 2] * 2],
        opset=11,
    ),
    "wrapping around": Case(
        [("Sub", "x nine", "y")], ("UINT8", [None]), np.uint8([3]), [250], {"nine": np.uint8(9)}, output=("UINT8", None)
    ),
    "NaN in an input": Case([("Relu", "x", "y")], ROWS, floats([NAN, -1]), [[NAN, 0]]),
    "NaN made on the way": Case([("Sqrt", "x", "root"), ("Relu", "root", "y")], ROWS, floats([-1, 4]), [[NAN, 2]]),
    "large ids": Case(
        [("Mod", "x thousand", "row"), ("Gather", "table row", "y")],
        *(IDS, np.int64([20000001, 123456789]), [1, 789], {"thousand": 1000, "table": np.arange(1000, dtype="f")}),
    ),
    "a lookup of large ids": Case(
        [("Equal", "x known", "is_known"), ("Cast", "is_known", "y", {"to": 1})],
        *(IDS, np.int64([20000000, 20000001]), [0, 1], {"known": 20000001}),
    ),
    "large integers in a loop": Case(
        [
            (
                "Loop",
                "twice yes x",
                "y",
                {"body": loop_body([("Div", "carried three", "changed")], {"three": np.int32(3)})},
            )
        ],
        *(INT32S, np.int32([2000000007]), [222222223], {"twice": 2, "yes": True}),
        output=INT32S,
    ),
    "a pool that rounds up": Case(
        [("MaxPool", "x", "y", {"kernel_shape": [1], "strides": [11], "ceil_mode": 1})],
        *(LINE, np.ones((1, 1, 13), "f"), [[[1, 1]]]),
    ),
    "a pool of padded negatives": Case(
        [("Neg", "x", "n"), ("Pad", "n pads", "p"), ("MaxPool", "p", "y", {"kernel_shape": [3]})],
        *(LINE, floats([[1, 2, 3]]), [[[0, -1, 0]]], {"pads": [0, 0, 1, 0, 0, 1]}),
    ),
    "FP32 weights": Case(
        [("MatMul", "x w", "p"), ("Add", "p half", "q"), ("MatMul", "q ten", "y")],
        *(("FP32", [None, 2]), floats([2019, 2016], [2021, 2018], [2024, 2020]), [[35], [35], [45]]),
        {"w": floats([1], [-1]), "half": floats(0.5), "ten": floats([10])},
    ),
}
ROUTES = {
    "auto": {},
    "onnxruntime": {"backend": "onnxruntime"},
    "provider": {"backend": "onnxruntime", "target_device": "CPU"},
    "openvino": {"backend": "openvino"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    paths = {name: case.save(folder / f"{name}.onnx") for name, case in CASES.items()}
    config = {f"{name} {route}": {"base_path": paths[name]} | own for name in CASES for route, own in ROUTES.items()}
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


@pytest.mark.parametrize("route", ["auto", "onnxruntime", "provider"])
@pytest.mark.parametrize("name", CASES)
def test_where_the_engine_is_free_the_answer_is_right(server, name, route):
    np.testing.assert_array_equal(CASES[name].call(server, f"{name} {route}"), CASES[name].y)


@pytest.mark.parametrize("name", CASES)
def test_where_openvino_is_demanded_it_is_right_or_an_error(server, name):
    try:
        answer = CASES[name].call(server, f"{name} openvino")
    except Refused as refused:
        answer = refused.text
    if isinstance(answer, str):
        assert "disagree" in answer or '"backend": "onnxruntime"' in answer
    else:
        np.testing.assert_array_equal(answer, CASES[name].y)


def test_harmless_values_are_still_answered_on_openvino(server):
    assert grpc_raw(server, "large ids openvino", SIDE | {"x": np.int64([2001])})["y"].tolist() == [1]
    assert grpc_raw(server, "NaN made on the way openvino", SIDE | {"x": floats([9])})["y"].tolist() == [[3]]
    assert server.runtime("FP32 weights auto")["backend"] == "openvino"


def test_a_detector_that_finds_nothing_gives_its_empty_result(unpolled, tmp_path):
    nodes = [("Greater", "x half", "found"), ("NonZero", "found", "where"), ("Cast", "where", "y", {"to": 1})]
    case = Case(nodes, ROWS, floats([0, 0]), None, {"half": np.float32(0.5)}, before=floats([1, 1]))
    unpolled.serve(m={"base_path": case.save(tmp_path / "m.onnx"), "backend": "openvino"})
    assert case.call(unpolled.server, "m").shape == (2, 0)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_an_empty_sequence_does_not_end_the_server(unpolled, tmp_path, kind, gates):
    nodes, constants = [(kind, "x w w", "y", {"hidden_size": 1})], {"w": np.ones((1, gates, 1), "f")}
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": ("FP32", [None, None, 1])}, {"y": ANY}, constants)
    unpolled.serve(m={"base_path": path})
    for shape in ((2, 0, 1), (0, 1, 1)):
        refused = refusal(grpc_raw, unpolled.server, "m", {"x": np.ones(shape, "f")})
        assert refused.status == 400, refused.text
        assert "cannot take an empty tensor" in refused.text
    assert grpc_raw(unpolled.server, "m", {"x": np.zeros((2, 1, 1), "f")})["y"].tolist() == [[[[0]]]] * 2


@pytest.mark.parametrize(
    "settings",
    [
        *({"backend": "openvino", "target_device": device} for device in ("CPU", "AUTO:CPU", "HETERO:CPU")),
        *({"backend": "onnxruntime", "target_device": device} for device in ("CPU", "AUTO:CPU")),
    ],
    ids=str,
)
def test_attention_over_one_key_does_not_spoil_longer_sequences(unpolled, tmp_path, settings):
    nodes = [("Transpose", "x", "t", {"perm": [0, 1, 3, 2]}), ("MatMul", "x t", "s"), ("Softmax", "s", "p")]
    path = models.save_onnx(
        tmp_path / "m.onnx", [*nodes, ("MatMul", "p x", "y")], {"x": ("FP32", [1, 8, None, 32])}, {"y": ANY}
    )
    unpolled.serve(m={"base_path": path, "verify": "off"} | settings).raise_for_status()
    for length in (1, 40):
        x = np.random.default_rng(0).random((1, 8, length, 32), "f")
        weights = np.exp(x @ x.swapaxes(2, 3))
        expected = weights / weights.sum(-1, keepdims=True) @ x
        np.testing.assert_allclose(grpc_raw(unpolled.server, "m", {"x": x})["y"], expected, atol=1e-4)


def test_colours_are_swapped_in_a_model_that_reads_its_inputs_shape(unpolled, tmp_path):
    nodes = [("Conv", "x w", "y"), ("Shape", "x", "shape"), ("Cast", "shape", "size", {"to": 1})]
    inputs, constants = {"x": ("FP32", [1, 3, None, None])}, {"w": np.eye(3, dtype="f").reshape(3, 3, 1, 1)}
    path = models.save_onnx(tmp_path / "m.onnx", nodes, inputs, {"y": ANY, "size": ANY}, constants)
    unpolled.serve(m={"base_path": path, "layout": "NHWC:NCHW", "color_format": "RGB:BGR"})
    assert grpc_raw(unpolled.server, "m", {"x": floats([[[1, 2, 3]]])})["y"].ravel().tolist() == [3, 2, 1]
    assert unpolled.server.runtime("m")["verification"]["status"] == "agrees"
