"""OpenVINO holds integers in 32 bits, does most of their arithmetic in FP32, and clamps where ONNX wraps around."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from openvino import opset15 as ops
from openvino.utils.node_factory import NodeFactory

from corkage.engines.openvino.hazards.graph import (
    COMPARING,
    CONTROL_FLOW,
    MOVING,
    Alarm,
    Operation,
    OperationGraph,
    Value,
    constant_of,
    describe,
)

_EXACT_IN_FP32 = 2**24 - 1
# The alarms themselves compute in FP32, so this limit leaves a margin for rounding below the end of INT32.
_EXACT_IN_INT32 = 2**31 - 512
# These operations compute in INT32. An alarm that reads their result also keeps them from being merged with operations
# that compute in FP32.
_IN_INT32 = frozenset(
    {
        *("Add", "Subtract", "Multiply", "Maximum", "Minimum", "Negative", "Abs", "CumSum"),
        *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitwiseRightShift"),
    }
)
# The true result of these operations may lie outside the range of their operands.
_GROWING = frozenset(
    {
        *("Add", "Subtract", "Multiply", "Power", "SquaredDifference", "Negative", "Abs"),
        *("CumSum", "ReduceSum", "ReduceProd", "ReduceL1", "MatMul", "Einsum", "Convolution", "GroupConvolution"),
    }
)
# These operations use integers only as positions or counts.
_TAKE_POSITIONS = MOVING | CONTROL_FLOW | {"ShapeOf", "OneHot", "StringTensorPack"}


def integer_alarms(graph: OperationGraph) -> Iterator[Alarm]:
    # Quantisation keeps its integers in range by design, and an alarm would keep the plugin from using INT8 kernels.
    quantised: set[Value] = set()
    for operation in graph.operations:
        _, kind, inputs, outputs = operation
        operands = [value for value in inputs if value in graph.from_request and _is_integer(value)]
        if operands and quantised.issuperset(operands):
            quantised.update(outputs)
        elif kind == "Convert" and inputs[0] in graph.from_request and _is_integer(outputs[0]):
            if inputs[0].get_element_type().is_real() and outputs[0].get_element_type().bitwidth <= 8:
                quantised.add(outputs[0])
            else:
                yield from _outside(operation, inputs[0], _limits(outputs[0], _EXACT_IN_INT32))
        elif operands and kind.startswith("Gather") and _is_too_wide(inputs[0]):
            yield from _outside(operation, _as_float(outputs[0]), _limits(outputs[0], _EXACT_IN_INT32))
        elif operands and _computes_with_integers(operation):
            yield from _arithmetic_alarms(operation, operands)


def _computes_with_integers(operation: Operation) -> bool:
    node, kind, inputs, _ = operation
    if kind in COMPARING:
        # Rounding cannot move a large number to the other side of a small one.
        constants = [elements for elements in map(constant_of, inputs) if elements is not None]
        return not any(np.abs(elements.astype(float)).max(initial=0) < _EXACT_IN_FP32 for elements in constants)
    is_standard = node.get_type_info().version_id.startswith("opset")
    return is_standard and kind != "Convert" and kind not in _TAKE_POSITIONS and _is_integer(inputs[0])


def _arithmetic_alarms(operation: Operation, operands: list[Value]) -> Iterator[Alarm]:
    node, kind, inputs, outputs = operation
    largest = _EXACT_IN_INT32 if kind in _IN_INT32 else _EXACT_IN_FP32
    if kind not in _IN_INT32:
        for value in operands:
            yield from _outside(operation, value, (-largest, largest))
    if kind in _GROWING:
        # Repeat the operation on floats, which neither wrap around nor clamp, to see the true result.
        count = 1 if kind == "CumSum" or kind.startswith("Reduce") else len(inputs)
        arguments = [*map(_as_float, inputs[:count]), *inputs[count:]]
        unbounded = NodeFactory(node.get_type_info().version_id).create(kind, arguments, node.get_attributes())
        yield from _outside(operation, unbounded.output(0), _limits(outputs[0], largest))
    elif kind == "BitwiseLeftShift":
        unbounded = ops.multiply(_as_float(inputs[0]), ops.power(np.float32(2), _as_float(inputs[1])))
        yield from _outside(operation, unbounded.output(0), _limits(outputs[0], _EXACT_IN_INT32))
    if _is_integer(outputs[0]):
        yield from _outside(operation, outputs[0], (-largest, largest))


def _outside(operation: Operation, value: Value, limits: tuple[int, int]) -> Iterator[Alarm]:
    """Yields an alarm for a value outside the limits, unless the value's type cannot exceed them."""
    low, high = limits
    if not value.get_element_type().is_real():
        own_low, own_high = _limits(value, _EXACT_IN_INT32 if operation.kind == "Convert" else 2**31)
        if low <= own_low and own_high <= high:
            return
    floats = _as_float(value)
    # A float is cut towards zero on its way to an integer. NaN fails the first comparison.
    inside = ops.logical_and(ops.less(floats, np.float32(high + 1)), ops.greater(floats, np.float32(low - 1)))
    yield Alarm(ops.logical_not(inside).output(0), f"{describe(operation)} meets an integer outside {low} to {high}")


def _limits(value: Value, largest: int) -> tuple[int, int]:
    element_type = value.get_element_type()
    if element_type.is_signed():
        half = 2 ** (element_type.bitwidth - 1)
        return max(-half, -largest), min(half - 1, largest)
    return 0, min(2**element_type.bitwidth - 1, largest)


def _is_too_wide(table: Value) -> bool:
    if not _is_integer(table) or table.get_element_type().bitwidth < 32 or (elements := constant_of(table)) is None:
        return False
    return bool(np.abs(elements.astype(float)).max(initial=0) >= 2**31)


def _is_integer(value: Value) -> bool:
    element_type = value.get_element_type()
    return bool(element_type.is_integral_number()) and element_type.to_string() not in ("string", "dynamic")


def _as_float(value: Value) -> Any:
    return ops.convert(value, np.float32).output(0)
