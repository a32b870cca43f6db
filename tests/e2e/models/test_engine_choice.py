import numpy as np
import onnx
import pytest

from corkage import Tensor
from corkage.engines.onnx import providers
from corkage.errors import LoadError
from harness import models
from harness.models import compiled

LARGE = 600
needs_provider = pytest.mark.skipif(
    not providers.has_provider(providers.OPENVINO_PROVIDER), reason="needs onnxruntime-openvino"
)


def large_then(path, node, output):
    nodes = [("MatMul", "x weights", "p"), node]
    constants = {"weights": models.dense_weights(0, LARGE)}
    return models.save_onnx(path, nodes, {"x": ("FP32", [LARGE, LARGE])}, {"y": output}, constants)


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
        (lambda path: large_then(path, ("Det", "p", "y"), ("FP32", None)), {}, "ONNX Runtime", "OpenVINO cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_auto(unpolled, tmp_path, build, settings, platform, reason):
    unpolled.serve(m={"base_path": build(tmp_path / "m.onnx"), "target_device": "CPU"} | settings).raise_for_status()
    assert reason in unpolled.server.runtime("m")["backend_reason"]
    assert unpolled.server.get("/v2/models/m")["platform"] == platform


@needs_provider
@pytest.mark.parametrize(
    ("settings", "provider"),
    [
        ({}, "CPU"),
        ({"plugin_config": {"INFERENCE_NUM_THREADS": 1}}, "CPU"),
        ({"target_device": "CPU"}, "OpenVINO"),
        ({"target_device": "AUTO:GPU,CPU"}, "OpenVINO"),
        ({"plugin_config": {"ENABLE_HYPER_THREADING": "no", "NUM_STREAMS": 2}}, "OpenVINO"),
    ],
)
def test_onnx_runtimes_providers(tmp_path, settings, provider):
    model = compiled(models.dense(tmp_path / "m.onnx"), backend="onnxruntime", **settings)
    assert model.describe()["properties"]["EXECUTION_PROVIDER"] == f"{provider}ExecutionProvider"
    x = np.ones((2, 64), "f")
    np.testing.assert_allclose(model.new_slot()([Tensor("x", x)])[0], models.dense_answer(x), atol=2e-2)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"backend": "onnxruntime", "layout": "NC"}, "cannot apply layout"),
        ({"target_device": "CUDA.1"}, "onnxruntime-gpu"),
        pytest.param(
            {"backend": "onnxruntime", "plugin_config": {"PERF_COUNT": 1}}, "PERF_COUNT", marks=needs_provider
        ),
        pytest.param(
            {"backend": "onnxruntime", "plugin_config": {"NUM_STREAM": 1}}, "'NUM_STREAMS'", marks=needs_provider
        ),
    ],
)
def test_what_an_engine_cannot_honour_is_an_error(tmp_path, settings, complaint):
    with pytest.raises(LoadError, match=complaint):
        compiled(models.dense(tmp_path / "m.onnx"), **settings)


def test_a_cuda_provider_that_does_not_start_never_falls_back_to_the_cpu(tmp_path, monkeypatch):
    if providers.has_provider(providers.CUDA_PROVIDER):
        pytest.skip("needs a build of ONNX Runtime without CUDA")
    monkeypatch.setattr("corkage.engines.inventory.has_provider", lambda _: True)
    with pytest.raises(LoadError, match="CUDAExecutionProvider"), pytest.warns(UserWarning, match="CUDA"):
        compiled(models.dense(tmp_path / "m.onnx"), target_device="CUDA")


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({}, "LATENCY"),
        ({"dynamic_batching": {}}, "THROUGHPUT"),
        ({"dynamic_batching": {}, "plugin_config": {"PERFORMANCE_HINT": "LATENCY"}}, "LATENCY"),
    ],
)
def test_batching_a_convolutional_model_asks_for_throughput(tmp_path, settings, hint):
    model = compiled(convolution(tmp_path / "m.onnx"), target_device="CPU", **settings)
    assert model.describe()["properties"]["PERFORMANCE_HINT"] == hint


def test_streams_never_exceed_the_threads_allowed(tmp_path):
    model = compiled(models.dense(tmp_path / "m.onnx"), plugin_config={"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 4})
    assert model.describe()["properties"]["INFERENCE_NUM_THREADS"] == 1


def test_a_sequence_output_is_refused_clearly(tmp_path):
    model = onnx.load(models.identity(tmp_path / "m.onnx"))
    model.graph.node[0].op_type = "SequenceConstruct"
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_sequence_value_info("y", 1, None))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(LoadError, match="'y' is a sequence"):
        compiled(tmp_path / "m.onnx")


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_read_only_inputs_are_left_alone_and_outputs_outlive_the_next_run(tmp_path, backend):
    port = ("FP32", [None, 4])
    path = models.save_onnx(tmp_path / "m.onnx", [("Neg", "x", "y")], {"x": port}, {"y": port})
    slot = compiled(path, backend=backend).new_slot()
    content = np.float32([1, 2, 3, 4]).tobytes()
    (first,) = slot([Tensor("x", content, [1, 4], "FP32")])
    slot([Tensor("x", np.zeros((1, 4), "f"))])
    assert (first.tolist(), np.frombuffer(content, "f").tolist()) == ([[-1, -2, -3, -4]], [1, 2, 3, 4])
