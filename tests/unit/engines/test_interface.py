import numpy as np
import pytest

from corkage import Tensor
from harness import models
from harness.models import compiled


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_read_only_inputs_are_left_alone_and_outputs_outlive_the_next_run(tmp_path, backend):
    port = ("FP32", [None, 4])
    path = models.save_onnx(tmp_path / "m.onnx", [("Neg", "x", "y")], {"x": port}, {"y": port})
    slot = compiled(path, backend=backend).new_slot()
    content = np.float32([1, 2, 3, 4]).tobytes()
    (first,) = slot([Tensor("x", content, [1, 4], "FP32")])
    slot([Tensor("x", np.zeros((1, 4), "f"))])
    assert (first.tolist(), np.frombuffer(content, "f").tolist()) == ([[-1, -2, -3, -4]], [1, 2, 3, 4])
