"""Finds the operations of a TFLite file on which LiteRT would crash, or answer with an earlier request's values."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from corkage.engines.slices import dropped_axes
from corkage.errors import InvalidRequest

_OPERATORS = schema.BuiltinOperator
_INTEGERS = {schema.TensorType.INT32: "<i4", schema.TensorType.INT64: "<i8"}


class Pick(NamedTuple):
    """A fixed index into an axis of open size, as in `x[5]`. LiteRT reads past the end of a shorter axis."""

    tensor: int
    axis: int
    position: int

    def fits(self, size: int) -> bool:
        return -size <= self.position < size

    def check(self, interpreter: Any) -> None:
        """Call it after a run, which has settled the tensor's shape."""
        # LiteRT gives no view of an empty tensor.
        with suppress(ValueError):
            if self.fits(interpreter.tensor(self.tensor)().shape[self.axis]):
                return
        raise InvalidRequest(f"The model cannot run on these inputs - its index {self.position} is out of bounds")


@dataclass
class LiteRtHazards:
    has_variables: bool = False
    picks: list[Pick] = field(default_factory=list)
    # This completes "the model ..." if it has a hazard that no check can catch.
    unwatchable: str | None = None


def find_hazards(content: bytes) -> LiteRtHazards:
    model, found = schema.Model.GetRootAs(content), LiteRtHazards()
    codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    operators = [max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) for code in codes]
    for number in range(model.SubgraphsLength()):
        graph = model.Subgraphs(number)
        for operation in map(graph.Operators, range(graph.OperatorsLength())):
            operator = operators[operation.OpcodeIndex()]
            found.has_variables |= operator == _OPERATORS.VAR_HANDLE
            if operator == _OPERATORS.FLOOR_MOD:
                # LiteRT checks for a zero divisor, but the processor also traps on the lowest integer over -1.
                divisors = graph.Tensors(operation.Inputs(1))
                if divisors.Type() in _INTEGERS and -1 in (_integers(model, divisors) or [-1]):
                    found.unwatchable = "takes a remainder by a computed integer"
            for pick in _picks(model, graph, operation) if operator == _OPERATORS.STRIDED_SLICE else ():
                # Only the main graph's tensors are still there after a run.
                if pick and number == 0:
                    found.picks.append(pick)
                else:
                    found.unwatchable = "picks a row by an index that cannot be checked"
    return found


def _picks(model: Any, graph: Any, operation: Any) -> Iterator[Pick | None]:
    """The single indices of a slice that may be out of bounds. None stands for one that the model computes."""
    options, table = schema.StridedSliceOptions(), operation.BuiltinOptions()
    if not table:
        return
    options.Init(table.Bytes, table.Pos)
    data, starts = graph.Tensors(operation.Inputs(0)), graph.Tensors(operation.Inputs(1))
    masks = options.ShrinkAxisMask(), options.NewAxisMask(), options.EllipsisMask()
    count, positions = starts.Shape(0), _integers(model, starts)
    sizes = [*map(data.ShapeSignature, range(data.ShapeSignatureLength()))] or [
        *map(data.Shape, range(data.ShapeLength()))
    ]
    for place, axis in dropped_axes(count, *([bit for bit in range(count) if mask >> bit & 1] for mask in masks)):
        pick = Pick(operation.Inputs(0), axis, positions[place]) if positions else None
        if not (pick and sizes and pick.fits(sizes[axis])):
            yield pick


def _integers(model: Any, tensor: Any) -> list[int]:
    """The values of a constant. A computed tensor has none."""
    buffer = model.Buffers(tensor.Buffer())
    return buffer.DataAsNumpy().view(np.dtype(_INTEGERS[tensor.Type()])).tolist() if buffer.DataLength() else []
