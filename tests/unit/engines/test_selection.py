import pytest

from corkage.engines.onnx import providers
from corkage.errors import LoadError
from harness import models
from harness.models import compiled

needs_provider = pytest.mark.skipif(
    not providers.has_provider(providers.OPENVINO_PROVIDER), reason="needs onnxruntime-openvino"
)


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
