import onnx
import pytest

from corkage.errors import LoadError
from harness import models
from harness.models import compiled


def test_a_sequence_output_is_refused_clearly(tmp_path):
    model = onnx.load(models.identity(tmp_path / "m.onnx"))
    model.graph.node[0].op_type = "SequenceConstruct"
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_sequence_value_info("y", 1, None))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(LoadError, match="'y' is a sequence"):
        compiled(tmp_path / "m.onnx")
