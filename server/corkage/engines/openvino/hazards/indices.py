"""OpenVINO answers an index outside its table with zeros or foreign memory, and may end the process on one."""

from typing import Any, NamedTuple

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import (
    Alarm,
    Operation,
    OperationGraph,
    Value,
    constant_of,
    describe,
    disarm,
)
from corkage.engines.value_guards import Guard, indexes_a_table

_KEEP_VALUES = frozenset({"Convert", "Reshape", "Squeeze", "Unsqueeze"})
# These operations produce indices that are always within the tensor that they searched.
_FIND_INDICES = frozenset({"TopK", "NonZero", "NonMaxSuppression", "Unique"})
# Each of these has its table and then its indices, and gets its axis from the input at this position.
_AXIS_INPUTS = {"Gather": 2, "ScatterUpdate": 3, "ScatterElementsUpdate": 3}
_BY_COORDINATES = frozenset({"GatherND", "ScatterNDUpdate"})
# Each of these gets the lengths of its sequences from the input at this position.
_LENGTH_INPUTS = {"LSTMSequence": 3, "GRUSequence": 2, "RNNSequence": 2}


class IndexHazards(NamedTuple):
    guards: list[Guard]
    alarms: list[Alarm]
    # This maps each input that indexes a table to the row count of the smallest such table.
    table_rows: dict[int, int]


def find_index_hazards(graph: OperationGraph, *, can_guard: bool) -> IndexHazards:
    """Finds indices that depend on a request.

    An input that reaches the operation unchanged gets a guard, which runs first. Other indices need an alarm, and the
    graph is changed so that the operation gets a harmless index in place of a wild one.
    """
    found, counted = IndexHazards([], [], {}), set[Value]()
    for operation in graph.operations:
        _, kind, inputs, outputs = operation
        if kind == "Range" or (kind != "ShapeOf" and not counted.isdisjoint(inputs)):
            counted.update(outputs)
        if kind in _LENGTH_INPUTS and inputs[_LENGTH_INPUTS[kind]] in graph.from_request:
            found.alarms.append(_wrong_length(operation))
        if not kind.startswith(("Gather", "Scatter", "Embedding")) or kind == "GatherTree":
            continue
        if inputs[1] in graph.from_request:
            _add_for_request(found, graph, operation, can_guard=can_guard)
        elif inputs[1] in counted and graph.varies(inputs[1]) and not graph.varies(inputs[0]):
            # These are positions that are counted up to a request's length, which may be more than their table has.
            found.alarms.append(_out_of_bounds(operation)._replace(is_drawback=False))
    return found


def _add_for_request(found: IndexHazards, graph: OperationGraph, operation: Operation, *, can_guard: bool) -> None:
    origin, was_reshaped = _origin(operation.inputs[1])
    if origin.get_node().get_type_name() in _FIND_INDICES and operation.kind == "Gather":
        return
    is_plain = origin.get_element_type().is_integral_number() and origin.get_element_type().bitwidth >= 8
    table = operation.inputs[0].get_partial_shape()
    if can_guard and is_plain and origin in graph.inputs and table.rank.is_static:
        position = graph.inputs.index(origin)
        if operation.kind in _BY_COORDINATES:
            axes = list(table)[_batch_axes(operation) :]
            if not was_reshaped and all(size.is_static for size in axes):
                found.guards.extend(indexes_a_table(position, n.get_length(), i) for i, n in enumerate(axes))
                return
        elif _counts_back(operation) and (axis := constant_of(_axis(operation))) is not None:
            rows = table[int(axis.flat[0]) % len(table)]
            if rows.is_static:
                found.guards.append(indexes_a_table(position, rows.get_length()))
                found.table_rows[position] = min(rows.get_length(), found.table_rows.get(position, 2**31))
                return
    found.alarms.append(_out_of_bounds(operation))


def _origin(value: Value) -> tuple[Value, bool]:
    """Traces a tensor back through casts and reshapes. Returns its source, and whether it was reshaped on the way."""
    was_reshaped = False
    while (kind := value.get_node().get_type_name()) in _KEEP_VALUES:
        value, was_reshaped = value.get_node().input_value(0), was_reshaped or kind != "Convert"
    return value, was_reshaped


def _counts_back(operation: Operation) -> bool:
    """Whether a negative index counts from the table's end."""
    return operation.kind != "ScatterUpdate" and not operation.kind.startswith("Embedding")


def _batch_axes(operation: Operation) -> int:
    return int(operation.node.get_attributes().get("batch_dims", 0))


def _axis(operation: Operation) -> Value:
    if operation.kind in _AXIS_INPUTS:
        return operation.inputs[_AXIS_INPUTS[operation.kind]]
    return ops.constant(np.int64(operation.node.get_attributes().get("axis", 0))).output(0)


def _sizes(tensor: Value, axes: Any) -> Any:
    return ops.gather(ops.shape_of(tensor, "i32"), axes, np.int64(0))


def _out_of_bounds(operation: Operation) -> Alarm:
    table, indices = operation.inputs[:2]
    if operation.kind in _BY_COORDINATES:
        first = np.array([_batch_axes(operation)], np.int32)
        rows = ops.slice(ops.shape_of(table, "i32"), first, ops.add(_sizes(indices, [-1]), first), np.ones(1, np.int32))
    else:
        rows = _sizes(table, ops.reshape(_axis(operation), np.zeros(0, np.int64), False))
    wanted, lowest = ops.convert(indices, np.int32), ops.negative(rows) if _counts_back(operation) else np.int32(0)
    test = ops.logical_or(ops.greater_equal(wanted, rows), ops.less(wanted, lowest)).output(0)
    # Gather only gives zeros.
    if operation.kind != "Gather":
        disarm(operation, 1, test, 0)
    return Alarm(test, f"{describe(operation)} gets an index that is out of bounds")


def _wrong_length(operation: Operation) -> Alarm:
    position = _LENGTH_INPUTS[operation.kind]
    lengths = ops.convert(operation.inputs[position], np.int32)
    test = ops.logical_or(ops.greater(lengths, _sizes(operation.inputs[0], [1])), ops.less(lengths, np.int32(0)))
    disarm(operation, position, test.output(0), 1)
    return Alarm(test.output(0), f"{describe(operation)} gets a length that its sequences do not have")
