"""OpenVINO's GPU plugin, on a real GPU or under scripts/with-emulated-gpu."""

import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw
from harness.server import Server, write_config

pytestmark = pytest.mark.gpu

# Two rows, since the plugin's kernel for a single row does not work on the emulated device.
X = np.random.default_rng(0).random((2, 64), "f")
EXACT = {"INFERENCE_PRECISION_HINT": "f32"}
PER_DEVICE = {"CPU": EXACT | {"INFERENCE_NUM_THREADS": 1}, "GPU": EXACT | {"GPU_QUEUE_THROTTLE": "low"}}
TUNED = {
    "NUM_STREAMS": 2,
    "GPU_QUEUE_THROTTLE": "low",
    "GPU_QUEUE_PRIORITY": "default",
    "GPU_HOST_TASK_PRIORITY": "high",
    "GPU_ENABLE_LOOP_UNROLLING": 0,
    "GPU_DISABLE_WINOGRAD_CONVOLUTION": "YES",
    "MODEL_PRIORITY": "high",
    "COMPILATION_NUM_THREADS": "1",
    "PERF_COUNT": True,
}
# Each model's target, properties, and the devices that should then run it.
ROUTES = {
    "cpu": ("CPU", EXACT, {"CPU"}),
    "default": (None, EXACT, {"GPU"}),
    "gpu": ("GPU", EXACT | TUNED, {"GPU"}),
    "numbered": ("GPU.0", {"DEVICE_PROPERTIES": PER_DEVICE}, {"GPU"}),
    "auto": ("AUTO:GPU,CPU", {"DEVICE_PROPERTIES": PER_DEVICE, "ENABLE_STARTUP_FALLBACK": False}, {"GPU"}),
    "hetero": ("HETERO:GPU,CPU", EXACT | {"GPU_QUEUE_THROTTLE": "LOW"}, {"GPU"}),
    "multi": ("MULTI:GPU,CPU", EXACT, {"GPU", "CPU"}),
    "batch": ("BATCH:GPU(2)", EXACT | {"AUTO_BATCH_TIMEOUT": 1}, {"GPU"}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not any(device.startswith("GPU") for device in ov.Core().available_devices):
        pytest.skip("needs a GPU, or scripts/with-emulated-gpu")
    folder = tmp_path_factory.mktemp("gpu")
    shared = {"base_path": models.dense(folder / "dense.onnx"), "batch_size": 2}
    config = {name: shared | {"target_device": route[0], "plugin_config": route[1]} for name, route in ROUTES.items()}
    config["missing"] = shared | {"target_device": "GPU.99"}
    config["preprocessed"] = {
        "base_path": models.ir_copy(folder / "copy.xml", [1, 3, 2, 2]),
        "target_device": "GPU",
        "plugin_config": EXACT,
        "layout": "NHWC:NCHW",
        "precision": "UINT8:FP32",
        "color_format": "RGB:BGR",
        "mean": "[1,2,3]",
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


@pytest.mark.parametrize("name", ROUTES)
def test_the_same_answer_on_every_route_and_a_true_report(server, name):
    assert not server.failure(name)
    for call in BOTH_PROTOCOLS:
        np.testing.assert_allclose(call(server, name, {"x": X})["y"], models.dense_answer(X), atol=1e-5)
    runtime = server.runtime(name)
    assert {device.partition(".")[0] for device in runtime["execution_devices"]} == ROUTES[name][2]
    assert runtime["backend"] == "openvino"


def test_properties_reach_the_gpu_plugin(server):
    runtime = server.runtime("gpu")
    expected = {
        "NUM_STREAMS": 2,
        "GPU_QUEUE_THROTTLE": "LOW",
        "MODEL_PRIORITY": "HIGH",
        "GPU_ENABLE_LOOP_UNROLLING": False,
    }
    assert {key: runtime["properties"][key] for key in expected} == expected
    assert runtime["operations"]
    assert server.runtime("numbered")["properties"]["GPU_QUEUE_THROTTLE"] == "LOW"
    for name in ("auto", "hetero"):
        per_device = server.runtime(name)["properties"]["DEVICE_PROPERTIES"]
        assert [own["GPU_QUEUE_THROTTLE"] for device, own in per_device.items() if "GPU" in device] == ["LOW"]
    assert server.get("/v2/models/gpu/config")["instance_group"][0]["kind"] == "KIND_GPU"


def test_preprocessing_runs_on_the_gpu(server):
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 2, 2, 3)
    y = BOTH_PROTOCOLS[0](server, "preprocessed", {"x": pixels})["y"]
    assert y.tolist() == (pixels[..., ::-1] - np.float32([1, 2, 3])).transpose(0, 3, 1, 2).tolist()


def test_devices_lists_the_gpu_and_a_missing_one_names_it(server):
    described = server.get("/v2/devices")
    gpu = next(device for device in described["devices"] if device["name"] == described["default_device"])
    assert gpu["properties"]["GPU_DEVICE_TOTAL_MEM_SIZE"] > 0
    assert gpu["properties"]["DEVICE_TYPE"] in ("INTEGRATED", "DISCRETE")
    assert "GPU.99 is not available; this machine has CPU, GPU" in server.failure("missing")


def test_a_single_row_is_right_wherever_the_model_ends_up(server, tmp_path):
    """On the emulated device a row is right at first, and wrong once the plugin has a kernel for its shape."""
    nodes = [("MatMul", "x w", "a"), ("Relu", "a", "b"), ("MatMul", "b w", "y")]
    weights, rows = models.dense_weights(0, 256), ("FP32", [None, 256])
    path = models.save_onnx(tmp_path / "mlp.onnx", nodes, {"x": rows}, {"y": rows}, {"w": weights})
    x = np.random.default_rng(0).random((1, 256), "f")
    config = {"free": {"base_path": path}, "fixed": {"base_path": path, "target_device": "GPU"}}
    with Server("--config_path", write_config(tmp_path / "config.json", config)) as own:
        runtime = own.runtime("free")
        assert runtime["precision"] == "FP32"
        if own.failure("fixed"):
            assert "x (1,256)" in own.failure("fixed")
            assert runtime["execution_devices"] == ["CPU"]
        else:
            assert runtime["verification"]["status"] == "agrees"
        for _ in range(500):
            np.testing.assert_allclose(
                grpc_raw(own, "free", {"x": x})["y"], np.maximum(x @ weights, 0) @ weights, atol=1e-3
            )
