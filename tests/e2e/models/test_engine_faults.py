"""Operations that an engine by itself gets wrong for some values or sizes, which made-up inputs need not meet."""

import numpy as np
import onnx
import openvino as ov
import pytest
from openvino import opset15 as ops

from harness import models
from harness.calls import grpc_raw, refusal

RANDOM = np.random.default_rng(0)
PRESSURES = np.float32(1013 + 0.3 * RANDOM.standard_normal((1, 2, 64)))
SCALES = {"s": np.ones(64, "f"), "b": np.zeros(64, "f"), "wide": np.ones((2, 64), "f"), "two": np.ones(2, "f")}
SPELT_OUT = [
    *(("ReduceMean", "x", "m", {"axes": [-1]}), ("Sub", "x m", "c"), ("Pow", "c square", "p")),
    *(("ReduceMean", "p", "v", {"axes": [-1]}), ("Add", "v epsilon", "a"), ("Sqrt", "a", "d")),
    *(("Div", "c d", "n"), ("Mul", "n s", "t"), ("Add", "t b", "y")),
]
# Each has its nodes, its opset, and the axes that it normalises.
NORMALISATIONS = {
    "layer": ([("LayerNormalization", "x s", "y")], 17, 2),
    "two axes": ([("LayerNormalization", "x wide", "y mean", {"axis": 1})], 18, (1, 2)),
    "after a sum": ([("Sub", "x x", "z"), ("Add", "x z", "k"), ("LayerNormalization", "k s b", "y")], 17, 2),
    "spelt out": (SPELT_OUT, 14, 2),
    "groups": ([("Sub", "two two", "z"), ("GroupNormalization", "x two z", "y", {"num_groups": 2})], 21, 2),
}


def serve(site, folder, nodes, shape, constants=None, types=("FP32", "FP32"), opset=17, **settings):
    ports = {"x": (types[0], shape)}, {"y": (types[1], None)}
    site.serve(m={"base_path": models.save_onnx(folder / "m.onnx", nodes, *ports, constants, opset=opset)} | settings)
    return lambda x: grpc_raw(site.server, "m", {"x": x})["y"]


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_values_far_from_zero_are_normalised(unpolled, tmp_path, name):
    (nodes, opset, axes), exact = NORMALISATIONS[name], PRESSURES.astype(float)
    constants = SCALES | {"square": np.float32(2), "epsilon": np.float32(1e-5)}
    call = serve(unpolled, tmp_path, nodes, [None, 2, 64], constants, opset=opset)
    assert unpolled.server.runtime("m")["backend"] == "onnxruntime"
    expected = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
    np.testing.assert_allclose(call(PRESSURES), expected, atol=2e-3)


@pytest.mark.parametrize(
    "node", [("ReduceSum", "x last", "y", {"keepdims": 0}), ("ReduceL1", "x", "y", {"axes": [-1], "keepdims": 0})]
)
def test_an_empty_tensor_is_reduced_over_a_negative_axis(unpolled, tmp_path, node):
    call = serve(unpolled, tmp_path, [node], [None, None], {"last": [-1]})
    assert [call(np.ones(shape, "f")).tolist() for shape in ((2, 0), (0, 3), (2, 3))] == [[0, 0], [], [3, 3]]


@pytest.mark.parametrize("settings", [{"backend": "openvino"}, {"backend": "onnxruntime", "target_device": "CPU"}])
def test_equal_values_keep_their_order_in_top_k(unpolled, tmp_path, settings):
    call = serve(unpolled, tmp_path, [("TopK", "x k", "v y")], [2, 200], {"k": [50]}, ("FP32", "INT64"), **settings)
    x = RANDOM.integers(0, 3, (2, 200)).astype("f")
    assert call(x).tolist() == np.argsort(-x, kind="stable")[:, :50].tolist()


def test_a_strided_convolution_of_one_channel_that_gives_one_column(unpolled, tmp_path):
    nodes, weights = [("Conv", "x w", "y", {"strides": [1, 3]})], {"w": np.ones((4, 1, 2, 3), "f")}
    x, expected = np.arange(16, dtype="f").reshape(1, 1, 4, 4), [[[[18], [42], [66]]] * 4]
    assert serve(unpolled, tmp_path, nodes, [None, 1, 4, 4], weights, backend="openvino")(x).tolist() == expected
    call = serve(unpolled, tmp_path, nodes, [None, 1, 4, None], weights, backend="openvino")
    assert "gives one column" in refusal(call, x).text
    assert call(np.tile(x, 2))[..., :1].tolist() == expected


def test_fp64_is_exact_or_refused(unpolled, tmp_path):
    port, x = ("FP64", [1]), {"x": np.float64([1798900701])}
    path = models.save_onnx(tmp_path / "m.onnx", [("Sub", "x t", "y")], {"x": port}, {"y": port}, {"t": [1798900700.0]})
    narrowed = [("Cast", "x", "n", {"to": 1}), ("Neg", "n", "m"), ("Cast", "m", "y", {"to": 11})]
    unpolled.serve(
        auto={"base_path": path},
        provider={"base_path": path, "backend": "onnxruntime", "target_device": "CPU"},
        forced={"base_path": path, "backend": "openvino", "verify": "off"},
        ir={"base_path": models.save_ir(tmp_path / "m.xml", ov.Core().read_model(path))},
        narrowed={"base_path": models.save_onnx(tmp_path / "n.onnx", narrowed, {"x": port}, {"y": port})}
        | {"backend": "openvino"},
    )
    assert [grpc_raw(unpolled.server, name, x)["y"].item() for name in ("auto", "provider")] == [1, 1]
    assert all("would compute FP64 as FP32" in unpolled.server.failure(name) for name in ("forced", "ir"))
    assert grpc_raw(unpolled.server, "narrowed", x)["y"].item() == -np.float32(1798900701)


def test_weights_of_8_bits_leave_a_requests_values_unrounded(unpolled, tmp_path):
    weights, x = RANDOM.integers(0, 256, (256, 256), np.uint8), RANDOM.standard_normal((4, 256)).astype("f")
    scales = np.full((256, 1), 0.01, "f")

    def build(values):
        return ops.matmul(values, ops.multiply(ops.convert(ops.constant(weights), np.float32), scales), False, True)

    unpolled.serve(m={"base_path": models.ir(tmp_path / "m.xml", build, [-1, 256])})
    np.testing.assert_allclose(grpc_raw(unpolled.server, "m", {"x": x})["y"], x @ (weights * scales).T, atol=1e-3)


def test_a_models_own_functions_are_mended_in_their_own_opset(unpolled, tmp_path):
    text = """
        <ir_version: 9, opset_import: ["": 18, "own": 1]>
        g (float[N,2,64] x, int64[N] k) => (float[N,2,64] y, float[N,2,64] far, int64[N] q) {
            y = own.Div(x)
            zeros = Sub(x, x)
            far = own.Share(x, zeros)
            q = own.Share(k, k)
        }
        <domain: "own", opset_import: ["": 17]>
        Div (a) => (b) {
            one = Constant<value = float[1] {1}>()
            b = LayerNormalization(a, one)
        }
        <domain: "own", opset_import: ["": 17]>
        Share (a, b) => (c) { c = Div(a, b) }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    unpolled.serve(m={"base_path": tmp_path / "m.onnx"}).raise_for_status()
    answer = grpc_raw(unpolled.server, "m", {"x": PRESSURES, "k": np.int64([3])})
    assert (answer["q"].tolist(), np.isinf(answer["far"]).all()) == ([1], True)
    np.testing.assert_allclose(answer["y"].std(-1), 1, atol=1e-3)
    refused = refusal(grpc_raw, unpolled.server, "m", {"x": PRESSURES, "k": np.int64([0])})
    assert refused.text.endswith("Div divides an integer by zero")


@pytest.mark.parametrize("shape", [[None, 1, None], [1, 1, 4]])
@pytest.mark.parametrize(
    ("ending", "datatype"),
    [
        ([("Floor", "q", "y")], "FP32"),
        ([("Neg", "q", "n"), ("Ceil", "n", "c"), ("Neg", "c", "y")], "FP32"),
        ([("Cast", "q", "y", {"to": onnx.TensorProto.INT32})], "INT32"),
    ],
)
def test_a_whole_quotient_does_not_fall_short(unpolled, tmp_path, shape, ending, datatype):
    nodes = [("Conv", "x one", "same"), ("Div", "same width", "q"), *ending]
    constants = {"one": np.ones((1, 1, 1), "f"), "width": np.float32(41)}
    call = serve(unpolled, tmp_path, nodes, shape, constants, ("FP32", datatype), backend="openvino")
    assert call(np.float32([[[41, 82, 164, 287]]])).tolist() == [[[1, 2, 4, 7]]]


def test_a_size_that_is_divided_and_rounded_stays_known(unpolled, tmp_path):
    nodes = [("Shape", "x", "s"), ("Cast", "s", "f", {"to": 1}), ("Div", "f by", "q"), ("Floor", "q", "w")]
    nodes += [("Cast", "w", "sizes", {"to": 7}), ("Slice", "x zeros sizes", "y")]
    serve(unpolled, tmp_path, nodes, [1, 82], {"by": np.float32([1, 2]), "zeros": [0, 0]}, backend="openvino")
    assert unpolled.server.runtime("m")["outputs"][0]["shape"] == [1, 41]
