"""Checks how a graph's nodes are connected, and derives what the executor needs from the connections."""

from graphlib import CycleError, TopologicalSorter

from corkage.errors import LoadError, suggestion
from corkage.servables.graphs.description import REQUEST, Graph, Node

# A Level lists the demultiplexers that a stream has passed and that have not been gathered, outermost first.
Level = tuple[str, ...]


class Topology:
    """A graph's nodes in running order, with the producer, the readers and the level of each stream."""

    def __init__(self, graph: Graph) -> None:
        """Raises LoadError, naming the node, if the graph is wrongly connected."""
        self.graph = graph
        if not graph.inputs or not graph.outputs:
            raise LoadError("a graph needs at least one input and one output")
        _require_distinct("two nodes are called", [node.name for node in graph.nodes])
        _require_distinct("two inputs are called", [name for name, _ in graph.inputs])
        _require_distinct("two outputs are called", [name for name, _ in graph.outputs])
        self.producers = self._find_producers()
        self.nodes = self._in_running_order()
        self.readers: dict[str, list[tuple[Node, int]]] = {stream: [] for stream in self.producers}
        for node in self.nodes:
            for position, (_, stream) in enumerate(node.inputs):
                self.readers[stream].append((node, position))
        self.output_names = {stream: [n for n, s in graph.outputs if s == stream] for _, stream in graph.outputs}

        start: Level = () if graph.demultiply is None else (REQUEST,)
        self.levels = {stream: start for _, stream in graph.inputs}
        self.node_levels: dict[Node, Level] = {}
        for node in self.nodes:
            level = self.node_levels[node] = self._level_of(node)
            self.levels |= {s: level if node.demultiply is None else (*level, node.name) for _, s in node.outputs}

    def _find_producers(self) -> dict[str, Node | None]:
        producers: dict[str, Node | None] = {stream: None for _, stream in self.graph.inputs}
        for node in self.graph.nodes:
            if not node.inputs or not node.outputs:
                raise LoadError(f"node {node.name!r} needs at least one input and one output")
            for _, stream in node.outputs:
                if stream in producers:
                    other = f"node {first.name!r}" if (first := producers[stream]) else "the graph's input"
                    raise LoadError(f"node {node.name!r} writes {stream!r}, and so does {other}")
                producers[stream] = node
        readers = [(f"node {node.name!r}", node.inputs) for node in self.graph.nodes]
        for reader, bindings in [*readers, ("the graph's output", self.graph.outputs)]:
            for _, stream in bindings:
                if stream not in producers:
                    raise LoadError(f"{reader} reads {stream!r}, which nothing writes{suggestion(stream, producers)}")
        return producers

    def _in_running_order(self) -> list[Node]:
        sources = {node: [p for _, s in node.inputs if (p := self.producers[s])] for node in self.graph.nodes}
        try:
            return list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            raise LoadError(f"the nodes form a cycle: {' -> '.join(node.name for node in error.args[1])}") from None

    def _level_of(self, node: Node) -> Level:
        levels = [self.levels[stream] for _, stream in node.inputs]
        deepest = max(levels, key=len)
        # An input from an outer level is allowed, and goes to every branch.
        if any(level != deepest[: len(level)] for level in levels):
            raise LoadError(f"node {node.name!r} mixes the branches of different demultiplexers; gather one first")
        if node.gather is None:
            return deepest
        if deepest[-1:] != (node.gather,):
            actual = f"the innermost is {deepest[-1]!r}" if deepest else "its inputs are not demultiplexed"
            raise LoadError(f"node {node.name!r} gathers from {node.gather!r}, but {actual}")
        return deepest[:-1]


def _require_distinct(complaint: str, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise LoadError(f"{complaint} {name!r}")
        seen.add(name)
