"""Adds checks to a graph, so that ONNX Runtime fails where an empty tensor would do harm.

ONNX Runtime ends the process when a recurrent layer gets an empty tensor. Concat does not check the other axes of an
empty tensor, and then leaves part of its output uninitialised, which may expose another request's data.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

from corkage.engines.onnx import messages
from corkage.engines.onnx.model_info import TYPE_NUMBERS, OnnxModelInfo

_RECURRENT = frozenset({"LSTM", "GRU", "DynamicQuantizeLSTM"})
_INTEGER_ATTRIBUTE = 2


def needs_checks(onnx_info: OnnxModelInfo) -> bool:
    is_open = not all(port.shape.is_static for port in onnx_info.inputs)
    return bool(onnx_info.operators & _RECURRENT) or (is_open and "Concat" in onnx_info.operators)


def with_checks(content: bytes) -> bytes:
    model, numbers = messages.Model.FromString(content), count()
    _add_checks(model.graph.nodes, {constant.name for constant in model.graph.initializers}, numbers)
    for function in model.functions:
        _add_checks(function.nodes, set(), numbers)
    return model.SerializeToString()


def _add_checks(nodes: Any, outer_constants: set[str], numbers: Iterator[int]) -> None:
    # Most Concat nodes only join shapes. They need no check, and a check would keep them from being optimised.
    constants_and_shapes = set(outer_constants)
    additions: list[tuple[int, _Check]] = []
    for position, node in enumerate(nodes):
        bodies = [attribute.graph.nodes for attribute in node.attributes if attribute.graph.nodes]
        for body in bodies:
            _add_checks(body, constants_and_shapes, numbers)
        if node.operator in ("Shape", "Size") or (not bodies and constants_and_shapes.issuperset(node.inputs)):
            constants_and_shapes.update(node.outputs)
        elif node.operator == "Concat" and len(node.inputs) > 1:
            check = _Check(f"the inputs of Concat {next(numbers)} do not fit together")
            check.require_filled(node)
            additions.append((position + 1, check))
        if node.operator in _RECURRENT and node.inputs:
            check = _Check(f"{node.operator} {next(numbers)} cannot take an empty tensor")
            is_empty = check.add("Not", check.is_not_zero(check.add("Size", node.inputs[0])))
            node.inputs[0] = check.unless(is_empty, node.inputs[0])
            additions.append((position, check))
    for position, check in reversed(additions):
        for each in reversed(check.nodes):
            nodes.insert(position, each)


class _Check:
    """Builds the ONNX nodes of one check. A failed check raises an engine error that contains `complaint`."""

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint
        self.nodes: list[messages.Node] = []

    def add(self, operator: str, *inputs: str) -> str:
        self.nodes.append(
            messages.Node(operator=operator, inputs=inputs, outputs=[f"{self._complaint} {len(self.nodes)}"])
        )
        return self.nodes[-1].outputs[0]

    def is_not_zero(self, number: str) -> str:
        return self._cast(number, "boolean")

    def unless(self, condition: str, tensor: str) -> str:
        """Passes the tensor through a Reshape that fails if the condition holds, by then asking for larger axes."""
        same = self.add("Reshape", tensor, self.add("Add", self.add("Shape", tensor), self._cast(condition, "i64")))
        # ONNX Runtime's error quotes the node's name, which is how the complaint reaches the client.
        self.nodes[-1].name = self._complaint
        return same

    def require_filled(self, concat: messages.Node) -> None:
        """Adds a check that the Concat's output has as many elements as its inputs together.

        Nothing reads the check's result, since that would hide the shape of the output. ONNX Runtime runs it anyway.
        """
        unfilled = self.add("Size", concat.outputs[0])
        for name in concat.inputs:
            unfilled = self.add("Sub", unfilled, self.add("Size", name))
        self.unless(self.is_not_zero(unfilled), concat.outputs[0])

    def _cast(self, value: str, to: str) -> str:
        output = self.add("Cast", value)
        self.nodes[-1].attributes.add(name="to", kind=_INTEGER_ATTRIBUTE, integer=TYPE_NUMBERS[to])
        return output
