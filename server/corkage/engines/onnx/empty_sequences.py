"""ONNX Runtime ends the process when a recurrent layer gets an empty tensor, so the graph is made to fail before it."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from corkage.engines.onnx import messages
from corkage.engines.onnx.outline import TYPE_NUMBERS

END_THE_PROCESS = frozenset({"LSTM", "GRU", "DynamicQuantizeLSTM"})
_INTEGER_ATTRIBUTE = 2


def refusing_empty_sequences(content: bytes) -> bytes:
    model, numbers = messages.Model.FromString(content), count()
    for nodes in (model.graph.nodes, *(function.nodes for function in model.functions)):
        _add_checks(nodes, numbers)
    return model.SerializeToString()


def _add_checks(nodes: Any, numbers: Iterator[int]) -> None:
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        for attribute in node.attributes:
            _add_checks(attribute.graph.nodes, numbers)
        if node.operator in END_THE_PROCESS and node.inputs:
            check = _check(node.inputs[0], f"{node.operator} {next(numbers)} cannot take an empty tensor")
            node.inputs[0] = check[-1].outputs[0]
            for each in reversed(check):
                nodes.insert(position, each)


def _check(sequence: str, name: str) -> list[messages.Node]:
    """Reshapes the sequence to its own shape, or, if it is empty, to one that is larger on every axis."""
    nodes: list[messages.Node] = []

    def add(operator: str, *inputs: str) -> str:
        nodes.append(messages.Node(operator=operator, inputs=inputs, outputs=[f"{name} {len(nodes)}"]))
        return nodes[-1].outputs[0]

    def cast(value: str, to: str) -> str:
        output = add("Cast", value)
        nodes[-1].attributes.add(name="to", kind=_INTEGER_ATTRIBUTE, integer=TYPE_NUMBERS[to])
        return output

    is_empty = cast(add("Not", cast(add("Size", sequence), "boolean")), "i64")
    add("Reshape", sequence, add("Add", add("Shape", sequence), is_empty))
    # The error names the node.
    nodes[-1].name = name
    return nodes
