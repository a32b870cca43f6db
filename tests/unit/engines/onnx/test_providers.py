import numpy as np
import pytest

from corkage import Tensor
from corkage.engines.onnx import providers
from corkage.errors import LoadError
from harness import models
from harness.models import compiled

needs_provider = pytest.mark.skipif(
    not providers.has_provider(providers.OPENVINO_PROVIDER), reason="needs onnxruntime-openvino"
)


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


def test_a_cuda_provider_that_does_not_start_never_falls_back_to_the_cpu(tmp_path, monkeypatch):
    if providers.has_provider(providers.CUDA_PROVIDER):
        pytest.skip("needs a build of ONNX Runtime without CUDA")
    monkeypatch.setattr("corkage.engines.inventory.has_provider", lambda _: True)
    with pytest.raises(LoadError, match="CUDAExecutionProvider"), pytest.warns(UserWarning, match="CUDA"):
        compiled(models.dense(tmp_path / "m.onnx"), target_device="CUDA")


def test_streams_never_exceed_the_threads_allowed(tmp_path):
    model = compiled(models.dense(tmp_path / "m.onnx"), plugin_config={"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 4})
    assert model.describe()["properties"]["INFERENCE_NUM_THREADS"] == 1
