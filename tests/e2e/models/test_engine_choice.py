import numpy as np
import pytest

from harness import models

# A square of this many weights has just over 16 MiB.
LARGE = 2050


def large_then(path, node, output):
    nodes = [("MatMul", "x weights", "p"), ("Gather", "p two", "square", {"axis": 1}), node]
    constants = {"weights": models.dense_weights(0, LARGE), "two": np.arange(2)}
    return models.save_onnx(path, nodes, {"x": ("FP32", [2, LARGE])}, {"y": output}, constants)


def convolution(path):
    port = ("FP32", [1, 1, None, None])
    return models.save_onnx(path, [("Conv", "x w", "y")], {"x": port}, {"y": port}, {"w": np.ones((1, 1, 3, 3), "f")})


@pytest.mark.parametrize(
    ("build", "settings", "platform", "reason"),
    [
        (models.dense, {}, "ONNX Runtime", "small"),
        (
            models.dense,
            {"plugin_config": {"INFERENCE_PRECISION_HINT": "FP32", "NUM_STREAMS": 2}},
            "ONNX Runtime",
            "small",
        ),
        (lambda path: models.dense(path, width=LARGE - 10), {}, "ONNX Runtime", "is small"),
        (lambda path: models.dense(path, width=LARGE), {}, "OpenVINO", "not small"),
        (lambda path: models.ir_dense(path.with_suffix(".xml")), {}, "OpenVINO", "not ONNX"),
        (convolution, {}, "OpenVINO", "not small"),
        (models.dense, {"batch_size": 2}, "OpenVINO", "batch_size needs"),
        (models.dense, {"plugin_config": {"PERF_COUNT": True}}, "OpenVINO", "PERF_COUNT needs"),
        (models.dense, {"plugin_config": {"DEVICE_PROPERTIES": {"CPU": {"LOG_LEVEL": "NO"}}}}, "OpenVINO", "LOG_LEVEL"),
        (models.dense, {"target_device": "AUTO:CPU"}, "OpenVINO", "AUTO:CPU"),
        (lambda path: models.identity(path, "BYTES"), {}, "OpenVINO", "not UTF-8"),
        (lambda path: models.adder(path, datatype="BF16"), {}, "OpenVINO", "ONNX Runtime cannot load"),
        (lambda path: large_then(path, ("ArgMax", "p", "y"), ("INT64", None)), {}, "ONNX Runtime", "INT64 outputs"),
        (lambda path: large_then(path, ("Cast", "p", "y", {"to": 11}), ("FP64", None)), {}, "ONNX Runtime", "FP64"),
        (lambda path: large_then(path, ("Det", "square", "y"), ("FP32", None)), {}, "ONNX Runtime", "OpenVINO cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_auto(unpolled, tmp_path, build, settings, platform, reason):
    unpolled.serve(m={"base_path": build(tmp_path / "m.onnx"), "target_device": "CPU"} | settings).raise_for_status()
    assert reason in unpolled.server.runtime("m")["backend_reason"]
    assert unpolled.server.get("/v2/models/m")["platform"] == platform
