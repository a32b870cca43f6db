import numpy as np
import pytest

from harness import models
from harness.models import compiled


def convolution(path):
    port = ("FP32", [1, 1, None, None])
    return models.save_onnx(path, [("Conv", "x w", "y")], {"x": port}, {"y": port}, {"w": np.ones((1, 1, 3, 3), "f")})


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
