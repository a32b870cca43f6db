import copy
import dataclasses

import openvino as ov
import pytest

from corkage.tensors.shapes import FREE, Dimension
from harness import models
from harness.models import compiled

ENGINES = ["openvino", "onnxruntime"]


@pytest.mark.parametrize("backend", ENGINES)
def test_a_relu_model(tmp_path, backend):
    port = ("FP32", [1, 3, 32, 32])
    path = models.save_onnx(tmp_path / "m.onnx", [("Relu", "data", "relu")], {"data": port}, {"relu": port})
    inputs = compiled(path, backend=backend).inputs
    (data,) = inputs
    assert inputs[0] is inputs["data"] is data
    assert (data.index, data.name, data.names, data.element_type.name) == (0, "data", {"data"}, "f32")
    assert (data.static_shape, data.consumers, data.layout, data.rt_info) == ((1, 3, 32, 32), ("Relu",), "", ())
    assert copy.deepcopy(data) == data
    assert len({data, copy.deepcopy(data)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.name = "other"


@pytest.mark.parametrize("backend", ENGINES)
def test_both_engines_order_and_name_ports_as_the_file_does(tmp_path, backend):
    port = ("FP32", [None, 2])
    nodes = [("Identity", "z", "a"), ("Identity", "z", "b"), ("Neg", "m", "c")]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"z": port, "m": port}, {"c": port, "b": port, "a": port})
    model = compiled(path, backend=backend)
    assert [port.name for port in sorted(model.inputs)] == ["z", "m"]
    assert [port.name for port in sorted(model.outputs)] == ["c", "b", "a"]
    assert model.inputs[0] < model.inputs[1]
    assert model.inputs[0].shape.dimensions == (FREE, Dimension(2, 2))
    with pytest.raises(ValueError, match=r"dynamic shape \(-1,2\)"):
        _ = model.inputs[0].static_shape


@pytest.mark.parametrize("backend", ENGINES)
def test_unknown_rank(tmp_path, backend):
    path = models.identity(tmp_path / "m.onnx", shape=None)
    if backend == "onnxruntime":
        shape = compiled(path, backend=backend).inputs[0].shape
        assert shape.rank is None
        assert shape.accepts([]) is True
        assert shape.accepts([1, 2, 3]) is True
    else:
        assert compiled(path, backend=backend, shape="(2,3)").inputs[0].static_shape == (2, 3)


def test_aliases_bounds_layout_and_runtime_information(tmp_path):
    def relu(x):
        x.output(0).add_names({"pixels", "image"})
        return ov.opset15.relu(x)

    path = models.ir(tmp_path / "m.xml", relu, ov.PartialShape("[1..8,3,?,32]"), layout="NCHW", output=None)
    model = compiled(path)
    port = model.inputs["x"]
    assert port is model.inputs["pixels"]
    assert (port.name, port.names, port.layout) == ("image", {"image", "pixels", "x"}, "NCHW")
    assert str(port.shape) == "(1:8,3,-1,32)"
    assert dict(port.rt_info) == {"layout_0": "[N,C,H,W]"}
    assert model.outputs[0].name == "out_0"
