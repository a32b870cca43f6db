"""OpenVINO answers an index outside its table with zeros or foreign memory, and a zero divisor ends the process."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import Alarm, Graph, Operation, Value, constant_of, describe
from corkage.engines.value_guards import Guard, divides, indexes_a_table

_KEEP_VALUES = frozenset({"Convert", "Reshape", "Squeeze", "Unsqueeze"})
# These operations produce indices that are always within the tensor that they searched.
_FIND_INDICES = frozenset({"TopK", "NonZero", "NonMaxSuppression", "Unique"})


class IndexHazards(NamedTuple):
    guards: list[Guard]
    alarms: list[Alarm]
    # This maps each input that indexes a table to the row count of the smallest such table.
    table_rows: dict[int, int]


def find_index_hazards(graph: Graph, *, can_guard: bool) -> IndexHazards:
    """Finds indices and divisors that depend on a request.

    An input that reaches the operation unchanged gets a guard, which runs first. Other indices need an alarm.
    """
    found = IndexHazards([], [], {})
    for operation in graph.operations:
        _, kind, inputs, outputs = operation
        divides_integers = kind in ("Divide", "Mod", "FloorMod") and outputs[0].get_element_type().is_integral()
        if not (divides_integers or kind.startswith("Gather")) or inputs[1] not in graph.from_request:
            continue
        origin, was_reshaped = _origin(inputs[1])
        is_plain = origin.get_element_type().is_integral_number() and origin.get_element_type().bitwidth >= 8
        position = graph.inputs.index(origin) if can_guard and is_plain and origin in graph.inputs else None
        table = inputs[0].get_partial_shape()
        if divides_integers:
            found.guards.extend([] if position is None else [divides(position)])
        elif table.rank.is_dynamic or origin.get_node().get_type_name() in _FIND_INDICES:
            continue
        elif kind == "GatherND":
            axes = list(table)[operation.node.get_attributes()["batch_dims"] :]
            if position is not None and not was_reshaped:
                found.guards.extend(
                    indexes_a_table(position, n.get_length(), i) for i, n in enumerate(axes) if n.is_static
                )
        elif (axis := _axis(operation)) is not None:
            if position is not None and (rows := table[axis % len(table)]).is_static:
                found.guards.append(indexes_a_table(position, rows.get_length()))
                found.table_rows[position] = min(rows.get_length(), found.table_rows.get(position, 2**31))
            else:
                found.alarms.extend(_out_of_bounds(operation, axis % len(table)))
    return found


def _origin(value: Value) -> tuple[Value, bool]:
    """Traces a tensor back through casts and reshapes. Returns its source, and whether it was reshaped on the way."""
    was_reshaped = False
    while (kind := value.get_node().get_type_name()) in _KEEP_VALUES:
        value, was_reshaped = value.get_node().input_value(0), was_reshaped or kind != "Convert"
    return value, was_reshaped


def _axis(gather: Operation) -> int | None:
    if gather.kind == "GatherElements":
        return int(gather.node.get_attributes()["axis"])
    axis = constant_of(gather.inputs[2]) if gather.kind == "Gather" else None
    return None if axis is None else int(axis.flat[0])


def _out_of_bounds(gather: Operation, axis: int) -> Iterator[Alarm]:
    table, indices = gather.inputs[:2]
    rows: Any = ops.convert(ops.gather(ops.shape_of(table), np.int64(axis), np.int64(0)), np.int32)
    wanted = ops.convert(indices, np.int32)
    test = ops.logical_or(ops.greater_equal(wanted, rows), ops.less(wanted, ops.negative(rows)))
    yield Alarm(test.output(0), f"{describe(gather)} gets an index that is out of bounds")
