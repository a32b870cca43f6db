"""Small real models, written as the tests need them."""

import numpy as np
import onnx
import openvino as ov
from onnx import helper, numpy_helper
from openvino import opset15 as ops

from corkage.config.model_settings import ModelSettings
from corkage.engines.interface import EngineOptions
from corkage.engines.onnx.model_info import read_onnx_info
from corkage.engines.selection import compile_model, rank_engines
from harness.calls import DTYPES


def compiled(path, **given):
    """The model on the engine that ranks first for it, in this process."""
    settings, onnx_info = ModelSettings(name="m", **given), read_onnx_info(path) if path.suffix == ".onnx" else None
    return compile_model(path, settings, rank_engines(path, onnx_info, settings)[0], EngineOptions())


def onnx_type(datatype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(DTYPES[datatype]))


def onnx_graph(nodes, inputs, outputs, constants=None):
    """`inputs` and `outputs` map a name to its datatype and shape. A node is (op, inputs, outputs, attributes)."""

    def values(ports):
        return [helper.make_tensor_value_info(name, onnx_type(kind), shape) for name, (kind, shape) in ports.items()]

    made = [helper.make_node(op, ins.split(), outs.split(), **dict(*rest)) for op, ins, outs, *rest in nodes]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    return helper.make_graph(made, "test", values(inputs), values(outputs), weights)


def save_onnx(path, nodes, inputs, outputs, constants=None, metadata=None, opset=19, **save_options):
    graph = onnx_graph(nodes, inputs, outputs, constants)
    sets = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in graph.node} - {""}]
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *sets], ir_version=9)
    helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **save_options)
    return path


def identity(path, datatype="FP32", shape=(None, None), **options):
    return save_onnx(path, [("Identity", "x", "y")], {"x": (datatype, shape)}, {"y": (datatype, shape)}, **options)


def lower_case(path):
    """As in scikit-learn's TF-IDF, it names no locale, and so needs en_US.UTF-8."""
    lower = ("StringNormalizer", "x", "y", {"case_change_action": "LOWER"})
    return save_onnx(path, [lower], {"x": ("BYTES", [None])}, {"y": ("BYTES", [None])})


def adder(path, amount=1, datatype="FP32", shape=(None, 4)):
    """y = x + amount"""
    constants = {"amount": np.array(amount, DTYPES[datatype])}
    return save_onnx(path, [("Add", "x amount", "y")], {"x": (datatype, shape)}, {"y": (datatype, shape)}, constants)


def adder_with_weights_in(path, location, amount):
    """y = x + amount, with the amount in a file of its own."""
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    (path.parent / location).write_bytes(np.full(4, amount, "f").tobytes())
    model = onnx.load(adder(path, [amount] * 4))
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def sum_and_difference(path):
    ports = {"a": ("FP32", (None, 2)), "b": ("FP32", (None, 2))}
    outputs = {"sum": ("FP32", (None, 2)), "difference": ("FP32", (None, 2))}
    return save_onnx(path, [("Add", "a b", "sum"), ("Sub", "a b", "difference")], ports, outputs)


def batch_reporter(path):
    """Gives x back as y, with the number of rows that it ran with in each element of `rows`."""
    nodes = [
        ("Identity", "x", "y"),
        ("Shape", "x", "count", {"end": 1}),
        ("Cast", "count", "number", {"to": onnx_type("FP32")}),
        ("Mul", "x zero", "zeros"),
        ("Add", "zeros number", "rows"),
    ]
    port = ("FP32", (None, None))
    return save_onnx(path, nodes, {"x": port}, {"y": port, "rows": port}, {"zero": np.float32(0)})


def spinner(path):
    """Loops `turns` times, at about a microsecond each, and answers with the count."""
    flag, count = onnx_type("BOOL"), onnx_type("INT64")
    info = helper.make_tensor_value_info
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["go_on"]), helper.make_node("Add", ["before", "one"], ["after"])],
        "body",
        [info("turn", count, []), info("go", flag, []), info("before", count, [])],
        [info("go_on", flag, []), info("after", count, [])],
    )
    constants = {"one": np.int64(1), "zero": np.int64(0), "yes": np.bool_(True)}
    nodes = [("Loop", "turns yes zero", "count", {"body": body})]
    return save_onnx(path, nodes, {"turns": ("INT64", [])}, {"count": ("INT64", [])}, constants)


def dense_weights(seed, width):
    return (np.random.default_rng(seed).standard_normal((width, width)) / width**0.5).astype("f")


def dense(path, seed=0, width=64, **options):
    """y = relu(x @ dense_weights(seed, width))"""
    port = ("FP32", (None, width))
    nodes = [("MatMul", "x weights", "product"), ("Relu", "product", "y")]
    return save_onnx(path, nodes, {"x": port}, {"y": port}, {"weights": dense_weights(seed, width)}, **options)


def dense_answer(x, seed=0):
    return np.maximum(x @ dense_weights(seed, x.shape[1]), 0)


def save_ir(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    ov.save_model(model, path, compress_to_fp16=False)
    return path


def ir(path, build, shape, element_type=np.float32, output="y", layout=None, rt_info=None):
    """An IR model that applies `build` to its one input, x."""
    x = ops.parameter(shape, element_type, name="x")
    x.output(0).set_names({"x"})
    if layout:
        x.set_layout(ov.Layout(layout))
    model = ov.Model([build(x)], [x])
    model.output(0).set_names({output} if output else set())
    for keys, value in (rt_info or {}).items():
        model.set_rt_info(value, keys.split("."))
    return save_ir(path, model)


def ir_copy(path, shape, element_type=np.float32, **options):
    """Its output equals its input, and is a tensor of its own."""
    return ir(path, lambda x: ops.maximum(x, x), shape, element_type, **options)


def ir_dense(path, seed=0, width=64):
    return ir(path, lambda x: ops.relu(ops.matmul(x, dense_weights(seed, width), False, False)), [-1, width])
