"""Many of OpenVINO's operations turn NaN into a number: Relu gives 0, Exp infinity, and Greater true."""

from typing import NamedTuple

from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import (
    MOVING,
    Alarm,
    Operation,
    OperationGraph,
    Value,
    constant_of,
    describe,
    union,
)
from corkage.engines.openvino.hazards.signs import Signs
from corkage.engines.value_guards import Guard, holds_numbers

_WITH_WEIGHTS = frozenset({"MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "Einsum"})
_RECURRENT = frozenset({"LSTMSequence", "GRUSequence", "RNNSequence"})
# These operations pass NaN on, and may turn infinity into NaN.
_ARITHMETIC = _WITH_WEIGHTS | {"Subtract", "Multiply", "Divide", "ReduceSum", "ReduceMean", "AvgPool", "Sin", "Cos"}
_KEEP_NAN = (
    MOVING
    | _ARITHMETIC
    | {"Add", "Negative", "Abs", "Sqrt", "Log", "Power", "Floor", "Ceiling", "Sigmoid", "Tanh", "Erf", "CumSum"}
    | {"BatchNormInference"}
)
_TEST_FOR_NAN = frozenset({"IsNaN", "IsFinite", "IsInf", "Equal", "NotEqual", "ShapeOf"})
_HAVE_A_DOMAIN = frozenset({"Asin", "Acos", "Acosh", "Atanh"})


class NanHazards(NamedTuple):
    guards: list[Guard]
    alarms: list[Alarm]
    # This is true if NaN in an input would be lost on a path to an output that passes no weights. In such a model NaN
    # stands for a missing value, whereas in a neural network it only ruins the whole answer.
    has_meaning: bool


def find_nan_hazards(graph: OperationGraph, signs: Signs) -> NanHazards:
    """Follows NaN and infinity from each input, and from each operation that can make them, to where they are lost."""
    origins: list[Value] = []
    makers: list[Operation] = []
    # Each tensor has bit masks of the origins that can reach it. `affected` tracks an infinity that may have become NaN
    # on the way.
    nan: dict[Value, int] = {}
    infinity: dict[Value, int] = {}
    affected: dict[Value, int] = {}
    lost_nan = lost_infinity = 0

    def add_origin(value: Value) -> None:
        bit = value.get_element_type().is_real() << len(origins)
        nan[value], infinity[value] = nan.get(value, 0) | bit, infinity.get(value, 0) | bit
        origins.append(value)

    for value in graph.inputs:
        add_origin(value)
    unweighted = {value for value in graph.inputs if nan[value]}
    changed_unweighted: set[Value] = set()
    for operation in graph.operations:
        _, kind, inputs, outputs = operation
        if kind in _TEST_FOR_NAN or (kind == "Select" and _tests_for_nan(inputs[0])):
            continue
        keeps_nan = kind in _KEEP_NAN or (kind == "Convert" and outputs[0].get_element_type().is_real())
        may_be_nan = union(nan, inputs)
        was_infinite = union(affected, inputs) | (union(infinity, inputs) if kind in _ARITHMETIC else 0)
        if keeps_nan:
            nan |= dict.fromkeys(outputs, may_be_nan)
            affected |= dict.fromkeys(outputs, was_infinite)
        else:
            lost_nan, lost_infinity = lost_nan | may_be_nan, lost_infinity | was_infinite
        if keeps_nan or kind == "Relu":
            infinity |= dict.fromkeys(outputs, union(infinity, inputs))
        if kind not in _WITH_WEIGHTS | _RECURRENT and not unweighted.isdisjoint(inputs):
            unweighted.update(outputs)
            if not keeps_nan or not changed_unweighted.isdisjoint(inputs):
                changed_unweighted.update(outputs)
        if outputs and outputs[0] in graph.from_request and _may_be_undefined(operation, signs):
            add_origin(outputs[0])
            makers.append(operation)

    lost = [(index, bool(lost_infinity >> index & 1)) for index in range(len(origins)) if lost_nan >> index & 1]
    count = len(graph.inputs)
    return NanHazards(
        [holds_numbers(index, finite=finite) for index, finite in lost if index < count],
        [_alarm(makers[index - count], finite=finite) for index, finite in lost if index >= count],
        any(result.output(0) in changed_unweighted for result in graph.model.get_results()),
    )


def _alarm(maker: Operation, *, finite: bool) -> Alarm:
    result = maker.outputs[0]
    test = ops.logical_not(ops.is_finite(result)) if finite else ops.is_nan(result)
    return Alarm(test.output(0), f"{describe(maker)} gives {'NaN or infinity' if finite else 'NaN'}")


def _may_be_undefined(operation: Operation, signs: Signs) -> bool:
    _, kind, inputs, outputs = operation
    if not outputs[0].get_element_type().is_real():
        return False
    match kind:
        case "Sqrt":
            return not signs.of(inputs[0]).non_negative
        case "Log":
            return not signs.of(inputs[0]).positive
        case "Divide" | "Mod" | "FloorMod":
            return not signs.of(inputs[1]).non_zero
        case "Power":
            exponent = constant_of(inputs[1])
            is_whole = exponent is not None and not (exponent % 1).any()
            return not is_whole and not signs.of(inputs[0]).non_negative
    return kind in _HAVE_A_DOMAIN


def _tests_for_nan(condition: Value) -> bool:
    """Whether a Select with this condition is the model's own way of replacing NaN."""
    node = condition.get_node()
    while node.get_type_name() in ("LogicalNot", "Convert"):
        node = node.input_value(0).get_node()
    if node.get_type_name() in ("Equal", "NotEqual"):
        return bool(node.input_value(0) == node.input_value(1))
    return node.get_type_name() in ("IsNaN", "IsFinite")
