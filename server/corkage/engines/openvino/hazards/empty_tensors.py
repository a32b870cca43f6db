"""OpenVINO skips an operation whose input is empty, which leaves an earlier request's values in its output."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import (
    COMPARING,
    CONTROL_FLOW,
    Alarm,
    Operation,
    OperationGraph,
    Value,
    constant_of,
    describe,
)
from corkage.engines.openvino.hazards.signs import Signs

# OpenVINO runs these operations even on an empty input, such as an empty cache of past tokens.
RUN_WHEN_EMPTY = frozenset({"Concat", "ShapeOf"})
_NEVER_SKIPPED = RUN_WHEN_EMPTY | CONTROL_FLOW | {"Result", "StringTensorPack"}
# The output of these operations is empty if, and only if, an input is.
_KEEP_EMPTINESS = COMPARING | {
    *("Add", "Subtract", "Multiply", "Divide", "Power", "Mod", "FloorMod", "Maximum", "Minimum", "SquaredDifference"),
    *("Abs", "Negative", "Sign", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Floor", "Ceiling", "Round", "Clamp"),
    *("Relu", "PRelu", "Elu", "Gelu", "Swish", "HSwish", "HSigmoid", "Sigmoid", "Tanh", "SoftPlus", "Mish"),
    *("LogicalAnd", "LogicalOr", "LogicalXor", "LogicalNot", "BitwiseAnd", "BitwiseOr", "IsNaN", "IsInf", "Select"),
    *("Convert", "ConvertLike", "FakeQuantize", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    *("Softmax", "LogSoftmax", "MVN", "NormalizeL2", "BatchNormInference", "CumSum"),
}
# The output of these operations is empty only if an input is.
_NEVER_SHRINK = _KEEP_EMPTINESS | {
    *("Concat", "Gather", "GatherND", "GatherElements", "MatMul", "Einsum", "ScaledDotProductAttention"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    *("ScatterUpdate", "ScatterNDUpdate", "ScatterElementsUpdate"),
}


def tensors_that_may_be_empty(graph: OperationGraph, filled_inputs: Collection[Value]) -> set[Value]:
    """The tensors that may be empty even though none of `filled_inputs` is.

    This infers the shapes again with each open size of those inputs at least 1, and restores them afterwards.
    """
    empty = {value for value in graph.inputs if value not in filled_inputs and _allows_empty(value)}
    declared = {value: ov.PartialShape(value.get_partial_shape()) for value in filled_inputs if _allows_empty(value)}
    for value, shape in declared.items():
        value.get_node().set_partial_shape(_bounded(shape, 1))
        value.get_node().validate_and_infer_types()
    signs = Signs(empty)
    for operation in graph.operations:
        if declared:
            # If shape inference fails, the wider shapes from before still hold.
            with suppress(RuntimeError):
                operation.node.validate_and_infer_types()
        empty_inputs = [value in empty for value in operation.inputs]
        inherits = all(empty_inputs) if operation.kind == "Concat" else any(empty_inputs)
        for index, value in enumerate(operation.outputs):
            shape = value.get_partial_shape()
            # The shape of a scalar is an empty tensor too, but it is harmless because it holds no request data.
            if shape.is_static and (0 not in shape.to_shape() or value not in graph.from_request):
                continue
            if inherits or (_allows_empty(value) and not _keeps_elements(operation, signs)):
                empty.add(value)
            if declared and shape.is_dynamic:
                operation.node.set_output_type(
                    index, value.get_element_type(), _bounded(shape, int(value not in empty))
                )
    for value, shape in declared.items():
        value.get_node().set_partial_shape(shape)
    if declared:
        graph.model.validate_nodes_and_infer_types()
    return empty


def empty_tensor_alarms(graph: OperationGraph, empty: set[Value]) -> Iterator[Alarm]:
    """Yields an alarm for each operation that may compute a non-empty output from an empty input."""
    for operation in graph.operations:
        node, kind, inputs, outputs = operation
        # An extension's operations are always run.
        if kind in _KEEP_EMPTINESS or kind in _NEVER_SKIPPED or not node.get_type_info().version_id.startswith("opset"):
            continue
        # Gather and Scatter do nothing when their indices are empty, so only their data input matters.
        read = inputs[:1] if kind.startswith(("Gather", "Scatter")) else inputs
        for source in (value for value in read if value in empty):
            for result in (value for value in outputs if value.get_target_inputs()):
                test = ops.logical_and(_is_empty(source), ops.logical_not(_is_empty(result)))
                yield Alarm(test.output(0), f"{describe(operation)} computes something from an empty tensor")


def _keeps_elements(operation: Operation, signs: Signs) -> bool:
    """Whether the operation's output is sure to be non-empty when all its inputs are."""
    node, kind, inputs, _ = operation
    match kind:
        case "Broadcast" | "Tile":
            return signs.of(inputs[1]).non_zero
        case "Interpolate":
            return node.get_attributes().get("shape_calculation_mode") == "sizes" and signs.of(inputs[1]).non_zero
        case "Pad":
            return all(signs.of(margins).non_negative for margins in inputs[1:3])
        case "Range" | "Slice":
            start, stop, step = inputs[kind == "Slice" :][:3]
            starts_at_zero = (first := constant_of(start)) is not None and not first.any()
            return starts_at_zero and signs.of(stop).positive and signs.of(step).positive
    return kind in _NEVER_SHRINK


def _allows_empty(value: Value) -> bool:
    shape = value.get_partial_shape()
    return shape.rank.is_dynamic or any(size.min_length == 0 for size in shape)


def _bounded(shape: Any, least: int) -> Any:
    """The shape, with the lower bound of each open size raised to 1, or lowered to 0."""
    if shape.rank.is_dynamic:
        return shape
    sizes = [
        size if size.is_static else ov.Dimension(least and max(size.min_length, least), size.max_length)
        for size in shape
    ]
    return ov.PartialShape(sizes)


def _is_empty(value: Value) -> Any:
    # A scalar has no sizes, so the appended 1 gives the minimum something to work on.
    sizes = ops.concat([ops.shape_of(value), ops.constant(np.ones(1, np.int64))], 0)
    return ops.equal(ops.reduce_min(sizes, [0], True), np.int64(0))
