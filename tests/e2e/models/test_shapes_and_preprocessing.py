import json
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from openvino import opset15 as ops

from corkage.servables.auto_shape import MAX_COMPILED_SHAPES
from harness import models
from harness.calls import BOTH_PROTOCOLS, call_grpc, grpc_raw, grpc_request, post, refusal, strings
from harness.server import Server, write_config

RANDOM = np.random.default_rng(0)
INTERLEAVED = {"layout": "NHWC:NCHW"}
# Each model: its file, its settings, and the shape that metadata then gives its first input.
WORKING = {
    "batch": ("planar", {"batch_size": 5}, [5, 3, 4, 6]),
    "batch-any": ("planar", {"batch_size": "-1"}, [-1, 3, 4, 6]),
    "batch-range": ("planar", {"batch_size": "2:4"}, [-1, 3, 4, 6]),
    "batch-zero": ("planar", {"batch_size": 0}, [1, 3, 4, 6]),
    "batch-auto": ("planar", {"batch_size": "auto"}, [1, 3, 4, 6]),
    "batch-last": ("planar", {"batch_size": 5, "layout": "CHWN"}, [1, 3, 4, 5]),
    "shape": ("planar", {"shape": "( 2, 3, -1, 2:8 )", "batch_size": 7}, [2, 3, -1, -1]),
    "shape-list": ("planar", {"shape": [2, 3, 1, 1]}, [2, 3, 1, 1]),
    "shape-client": ("planar", INTERLEAVED | {"shape": "(1,8,9,3)"}, [1, 8, 9, 3]),
    "shape-auto": ("dense", {"shape": "auto"}, [1, 64]),
    "per-input": ("pair", {"shape": {"a": "(1,2)", "b": "auto"}}, [1, 2]),
    "layouts": ("planar", {"layout": {"x": "nhwc:nchw", "y": "NHWC:NCHW"}}, [1, 4, 6, 3]),
    "declared": ("planar", {"layout": "NHWC"}, [1, 3, 4, 6]),
    "volume": ("volume", {"layout": '{"x": "NDHWC:NCDHW"}'}, [1, 2, 4, 6, 3]),
    "volume-out": ("volume", {"layout": {"y": "NDHWC:NCDHW"}}, [1, 3, 2, 4, 6]),
    "everything": (
        "planar",
        INTERLEAVED | {"color_format": "rgb:bgr", "precision": "uint8:fp32", "mean": "(1, 2, 3)", "scale": [2, 4, 8]},
        [1, 4, 6, 3],
    ),
    "scalars": ("planar", {"mean": "-1.5", "scale": 2}, [1, 3, 4, 6]),
    "grey": ("grey", INTERLEAVED | {"color_format": "GRAY:BGR"}, [1, 4, 6, 3]),
    **{
        name: ("planar", INTERLEAVED | {"color_format": f"BGR:{name}", "precision": "UINT8:FP32"}, shape)
        for name, shape in [("NV12", [1, 6, 6, 1]), ("I420", [1, 6, 6, 1]), ("NV12_2", None), ("I420_3", None)]
    },
    **{name: ("row", {"precision": f"{name}:FP32"}, [1, 9]) for name in ("UINT1", "UINT4", "INT4", "FP16", "BF16")},
    "frames": (
        "planar",
        INTERLEAVED | {"color_format": "BGR:NV12", "precision": "UINT8:FP32", "shape": "(1,-1,-1,1)"},
        None,
    ),
    "mapped": ("mapped/m", {"shape": {"pixels": "(1,2,2,3)"}, "layout": {"pixels": "NHWC:NCHW"}}, [1, 2, 2, 3]),
    "mapped-onnx": ("mapped/add", {}, [-1, 4]),
}
FAILING = {
    "malformed": ("planar", {"shape": "(1,3,x)"}, "shape: '(1,3,x)': expected each size"),
    "backwards": ("planar", {"batch_size": "8:2"}, "a range such as 1:8"),
    "unknown": ("planar", {"shape": {"X": "(1)"}}, "shape names 'X' (did you mean 'x'?)"),
    "unnamed": ("pair", {"shape": "(1,2)"}, "only a model with one input"),
    "impossible": ("dense", {"shape": "(1,65)"}, "cannot apply shape"),
    "rank": ("dense", INTERLEAVED, "layout NHWC does not fit 'x', whose shape is (1,64)"),
    "channels": ("planar", {"mean": "[1,2,3]"}, "set layout"),
    "count": ("planar", {"mean": "[1,2]", "layout": "NCHW"}, "cannot apply layout, mean"),
    "several": ("pair", {"scale": "2"}, "only a model with one input"),
    "zero": ("planar", {"scale": "0"}, "expected no zero"),
    "colon": ("planar", {"color_format": "RGB"}, "expected MODEL:CLIENT"),
    "old-name": ("mapped/m", {"shape": {"x": "(1,3,2,2)"}}, "the model has inputs pixels"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    shapes = {"planar": [1, 3, 4, 6], "mapped/m": [1, 3, 4, 6], "grey": [1, 1, 4, 6], "volume": [1, 3, 2, 4, 6]}
    paths = {name: models.ir_copy(folder / f"{name}.xml", shape) for name, shape in (shapes | {"row": [1, 9]}).items()}
    weights = models.dense_weights(0, 64)
    paths["dense"] = models.ir(folder / "dense.xml", lambda x: ops.relu(ops.matmul(x, weights, False, False)), [1, 64])
    ports = {"a": ("FP32", [3, 2]), "b": ("FP32", [3, 2])}
    paths["pair"] = models.save_onnx(folder / "pair.onnx", [("Add", "a b", "y")], ports, {"y": ("FP32", [3, 2])})
    paths["mapped/add"] = models.adder(folder / "mapped/add.onnx")
    mapping = {"inputs": {"x": "pixels"}, "outputs": {"y": "answer", "Y2": "other"}}
    (folder / "mapped/mapping_config.json").write_text(json.dumps(mapping), "utf-8-sig")
    exact = {"plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}}
    config = {name: {"base_path": paths[file]} | exact | own for name, (file, own, _) in (WORKING | FAILING).items()}
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


def pixels(*shape):
    return RANDOM.integers(0, 256, shape).astype("f")


@pytest.mark.parametrize("name", [name for name, (*_, shape) in WORKING.items() if shape])
def test_metadata_shows_the_clients_side(server, name):
    assert server.get(f"/v2/models/{name}")["inputs"][0]["shape"] == WORKING[name][2]


@pytest.mark.parametrize("name", FAILING)
def test_settings_that_cannot_apply_say_why(server, name):
    assert FAILING[name][2] in server.failure(name)


@pytest.mark.parametrize(
    ("name", "taken", "refused"),
    [
        ("batch", [(5, 3, 4, 6)], [(1, 3, 4, 6)]),
        ("batch-any", [(0, 3, 4, 6), (9, 3, 4, 6)], [(1, 3, 4, 7)]),
        ("batch-range", [(2, 3, 4, 6), (4, 3, 4, 6)], [(1, 3, 4, 6), (5, 3, 4, 6)]),
        ("batch-auto", [(3, 3, 4, 6), (1, 3, 4, 6), (3, 3, 4, 6)], [(1, 3, 4, 7), (3, 4, 6)]),
        ("shape", [(2, 3, 1, 2), (2, 3, 50, 8)], [(2, 3, 1, 9), (7, 3, 1, 2)]),
    ],
)
def test_shapes_taken_and_refused(server, name, taken, refused):
    for x in (pixels(*shape) for shape in taken):
        assert np.array_equal(grpc_raw(server, name, {"x": x})["y"], x)
    for shape in refused:
        assert refusal(grpc_raw, server, name, {"x": pixels(*shape)}).status == 400


def test_auto_serves_many_shapes_at_once_and_keeps_few(server):
    def check(rows):
        x = pixels(rows, 64) / 256
        np.testing.assert_allclose(
            BOTH_PROTOCOLS[rows % 2](server, "shape-auto", {"x": x})["y"], models.dense_answer(x), atol=1e-5
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [*range(1, 13)] * 3))
    assert len(server.runtime("shape-auto")["compiled_shapes"]) == MAX_COMPILED_SHAPES
    refused = refusal(grpc_raw, server, "shape-auto", {"x": pixels(1, 65)})
    assert refused.status == 400, refused.text
    assert "cannot be reshaped to x (1,65)" in refused.text
    check(1)


def test_auto_applies_only_to_its_input(server):
    a, b = pixels(1, 2), pixels(5, 2)
    assert np.array_equal(grpc_raw(server, "per-input", {"a": a, "b": b})["y"], a + b)
    assert refusal(grpc_raw, server, "per-input", {"a": b, "b": b}).status == 400


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("layouts", (1, 4, 6, 3), lambda x: x),
        ("declared", (1, 3, 4, 6), lambda x: x),
        ("shape-client", (1, 8, 9, 3), lambda x: x.transpose(0, 3, 1, 2)),
        ("volume", (1, 2, 4, 6, 3), lambda x: x.transpose(0, 4, 1, 2, 3)),
        ("volume-out", (1, 3, 2, 4, 6), lambda x: x.transpose(0, 2, 3, 4, 1)),
        ("scalars", (1, 3, 4, 6), lambda x: (x + 1.5) / 2),
        ("grey", (1, 4, 6, 3), lambda x: cv2.cvtColor(x[0], cv2.COLOR_BGR2GRAY)[None, None]),
    ],
)
def test_layouts_and_steps(server, name, shape, expected):
    x = pixels(*shape)
    np.testing.assert_allclose(grpc_raw(server, name, {"x": x})["y"], expected(x), atol=1e-3)


def test_steps_run_in_the_order_colour_precision_mean_scale(server):
    x = pixels(1, 4, 6, 3).astype(np.uint8)
    expected = ((x[..., ::-1] - np.float32([1, 2, 3])) / [2, 4, 8]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(grpc_raw(server, "everything", {"x": x})["y"], expected, atol=1e-4)
    (port,) = server.runtime("everything")["inputs"]
    assert (port["datatype"], port["layout"]) == ("UINT8", "NHWC")


@pytest.mark.parametrize("name", ["NV12", "I420", "NV12_2", "I420_3"])
def test_camera_formats(server, name):
    frame = RANDOM.integers(16, 236, (6, 6), np.uint8)
    luma, chroma = frame[:4].reshape(1, 4, 6, 1), frame[4:]
    u, v = chroma.reshape(2, 1, 2, 3, 1)
    planes = {"NV12_2": {"x/Y": luma, "x/UV": chroma.reshape(1, 2, 3, 2)}, "I420_3": {"x/Y": luma, "x/U": u, "x/V": v}}
    y = grpc_raw(server, name, planes.get(name, {"x": frame.reshape(1, 6, 6, 1)}))["y"]
    expected = cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12 if "NV12" in name else cv2.COLOR_YUV2BGR_I420)
    np.testing.assert_allclose(y[0].transpose(1, 2, 0), expected, atol=1)


def test_a_camera_format_takes_only_whole_frames(server):
    assert grpc_raw(server, "frames", {"x": np.zeros((1, 12, 2, 1), np.uint8)})["y"].shape == (1, 3, 8, 2)
    png = strings(cv2.imencode(".png", np.zeros((6, 6), np.uint8))[1].tobytes())
    for x in (np.zeros((1, 6, 3, 1), np.uint8), np.zeros((1, 7, 4, 1), np.uint8), png):
        assert refusal(grpc_raw, server, "frames", {"x": x}).status == 400


@pytest.mark.parametrize(
    ("datatype", "raw", "expected"),
    [
        ("UINT1", b"\xa1\x80", [1, 0, 1, 0, 0, 0, 0, 1, 1]),
        ("UINT4", b"\x21\x43\x65\x87\x0f", [1, 2, 3, 4, 5, 6, 7, 8, 15]),
        ("INT4", b"\x21\x43\x65\x87\x0f", [1, 2, 3, 4, 5, 6, 7, -8, -1]),
        ("FP16", b"\x00\x3c" * 9, [1] * 9),
        ("BF16", b"\x80\x3f" * 9, [1] * 9),
    ],
)
def test_narrow_types_travel_as_raw_bytes(server, datatype, raw, expected):
    entry = {"name": "x", "datatype": datatype, "shape": [1, 9]}
    assert server.get(f"/v2/models/{datatype}")["inputs"] == [entry]
    assert post(server, datatype, {"inputs": [entry]}, raw).json()["outputs"][0]["data"] == expected
    request = grpc_request(datatype, {}, raw_input_contents=[raw])
    request.inputs.add(**entry)
    assert call_grpc(server, request)["y"].tolist() == [expected]
    request.raw_input_contents[0] += b"\0"
    assert f"Expected: {len(raw)} bytes" in refusal(call_grpc, server, request).text


@pytest.mark.parametrize(("name", "shape"), [("mapped", (1, 2, 2, 3)), ("mapped-onnx", (1, 4))])
def test_mapping_config_renames_ports_on_both_engines(server, name, shape):
    assert list(grpc_raw(server, name, {"pixels": pixels(*shape)})) == ["answer"]
    assert refusal(grpc_raw, server, name, {"x": pixels(*shape)}).status == 400
    (warning,) = server.runtime(name)["warnings"]
    assert "'Y2', which the model lacks" in warning
