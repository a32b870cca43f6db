"""Checks that what each node gives suits the nodes that take it, and derives the graph's own ports."""

from collections.abc import Mapping
from typing import NamedTuple

from corkage.errors import LoadError, suggestion
from corkage.servables.graphs.description import DYNAMIC, REQUEST, Binding, Node
from corkage.servables.graphs.topology import Level, Topology
from corkage.tensors.element_types import ANY_TYPE, STRING, ElementType
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import ANY_SHAPE, FREE, Dimension, PartialShape


class NodePorts(NamedTuple):
    """Empty ports say nothing: Python code need not declare its own."""

    inputs: Ports
    outputs: Ports


class UntypedGraph(NamedTuple):
    """With the ports of the models that a graph uses, this is all that `derive_ports` needs."""

    topology: Topology
    handler_ports: dict[Node, NodePorts]


def untyped_ports(bindings: list[Binding]) -> Ports:
    return Ports(Port(index, name, ANY_TYPE, ANY_SHAPE) for index, (name, _) in enumerate(bindings))


class TensorType(NamedTuple):
    element_type: ElementType = ANY_TYPE
    shape: PartialShape = ANY_SHAPE
    holds: str = ""

    def __str__(self) -> str:
        return f"{self.element_type.datatype} {self.shape}"


def derive_ports(topology: Topology, node_ports: Mapping[Node, NodePorts]) -> NodePorts:
    """Raises LoadError, naming the node."""
    graph = topology.graph
    types = {stream: TensorType() for _, stream in graph.inputs}
    counts = {REQUEST: Dimension.of(graph.demultiply or DYNAMIC)}

    def stacked(kind: TensorType, level: Level) -> TensorType:
        if kind.shape.dimensions is None:
            return kind
        return kind._replace(shape=PartialShape((*(counts[name] for name in level), *kind.shape.dimensions)))

    for node in topology.nodes:
        inputs, outputs = node_ports[node]
        taken_types = _types_of(node, node.inputs, inputs, "input")
        if unfed := [port.name for port in inputs.required if not port.names & {name for name, _ in node.inputs}]:
            raise LoadError(f"node {node.name!r} gets nothing for its input {unfed[0]!r}")
        for (name, stream), taken in zip(node.inputs, taken_types, strict=True):
            gathered = topology.levels[stream][len(topology.node_levels[node]) :]
            given = stacked(types[stream], gathered)
            both = _both(given, taken)
            is_decoded = given.element_type is STRING and taken.shape.rank in (2, 4)
            if both is None and not is_decoded:
                source = f"node {p.name!r} gives" if (p := topology.producers[stream]) else "another node takes"
                raise LoadError(f"node {node.name!r} takes {taken} for {name!r}, but {source} {stream!r} as {given}")
            if both and topology.producers[stream] is None and not gathered:
                types[stream] = both
        counts[node.name] = Dimension.of(node.demultiply or DYNAMIC)
        for (name, stream), kind in zip(node.outputs, _types_of(node, node.outputs, outputs, "output"), strict=True):
            types[stream] = kind if node.demultiply is None else _without_first_axis(node, name, kind)

    def ports(bindings: list[Binding]) -> Ports:
        kinds = ((name, stacked(types[stream], topology.levels[stream])) for name, stream in bindings)
        return Ports(
            Port(index, name, kind.element_type, kind.shape, holds=kind.holds)
            for index, (name, kind) in enumerate(kinds)
        )

    return NodePorts(ports(graph.inputs), ports(graph.outputs))


def _types_of(node: Node, bindings: list[Binding], ports: Ports, side: str) -> list[TensorType]:
    types = []
    for name, _ in bindings:
        port = ports.find(name)
        if ports and not port:
            hint = suggestion(name, [each.name for each in ports])
            raise LoadError(f"node {node.name!r} has no {side} {name!r}{hint}; it has {ports}")
        types.append(TensorType(port.element_type, port.shape, port.holds) if port else TensorType())
    return types


def _without_first_axis(node: Node, name: str, kind: TensorType) -> TensorType:
    dimensions = kind.shape.dimensions
    if dimensions is None:
        return kind
    if not dimensions or _overlap(dimensions[0], Dimension.of(node.demultiply or DYNAMIC)) is None:
        raise LoadError(f"node {node.name!r} has demultiply_count {node.demultiply}, but gives {name!r} as {kind}")
    keeps_an_axis = kind.element_type is STRING and len(dimensions) == 1
    return TensorType(kind.element_type, PartialShape.of([1]) if keeps_an_axis else PartialShape(dimensions[1:]))


def _both(one: TensorType, other: TensorType) -> TensorType | None:
    """What suits both, if anything does."""
    types = {one.element_type, other.element_type} - {ANY_TYPE}
    shapes = [kind.shape.dimensions for kind in (one, other) if kind.shape.dimensions is not None]
    if len(types) > 1 or len(set(map(len, shapes))) > 1:
        return None
    overlaps = [_overlap(*sizes) for sizes in zip(*shapes, strict=True)]
    if None in overlaps:
        return None
    shape = PartialShape(tuple(filter(None, overlaps))) if shapes else ANY_SHAPE
    is_first_taker = one.element_type is ANY_TYPE
    holds = other.holds if is_first_taker or one.holds == other.holds else ""
    return TensorType(types.pop() if types else ANY_TYPE, shape, holds)


def _overlap(one: Dimension, other: Dimension = FREE) -> Dimension | None:
    low = max(one.low, other.low)
    high = min((each.high for each in (one, other) if each.high is not None), default=None)
    return Dimension(low, high) if high is None or low <= high else None
