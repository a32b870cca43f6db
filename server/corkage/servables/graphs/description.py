"""A graph as the executor takes it. Both file formats are translated into this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# This is the demultiplexer's name when a pipeline splits the request itself.
REQUEST = "request"
# As a branch count, this means one branch for each row, however many there are.
DYNAMIC = -1


class Binding(NamedTuple):
    """A tensor as a node or a client names it, and the stream that carries it."""

    name: str
    stream: str


class ModelCall(NamedTuple):
    """A node's call to a served model."""

    name: str
    version: str = ""


class PythonCall(NamedTuple):
    """A node's call to a Python handler."""

    path: Path
    kwargs: dict[str, Any]
    # These are the node's settings that override the graph's.
    settings: dict[str, Any]
    may_yield: bool = False
    # If so, an output that the node does not name is dropped, and is no error.
    may_give_more: bool = False


@dataclass(eq=False)
class Node:
    """One step of a graph: what it calls, and the streams that it reads and writes."""

    name: str
    call: ModelCall | PythonCall
    inputs: list[Binding]
    outputs: list[Binding]
    # Each sync set lists input positions. The node runs when one set has all that it will get for a timestamp. By
    # default, all inputs form one set.
    sync_sets: list[list[int]] = field(default_factory=list)
    # If set, each output is split along its first axis, and the nodes that follow run once for each branch.
    demultiply: int | None = None
    # This names the demultiplexer whose branches are stacked again before this node runs.
    gather: str | None = None


@dataclass
class Graph:
    """A graph's inputs, outputs and nodes. Topology checks how they are connected."""

    inputs: list[Binding]
    outputs: list[Binding]
    nodes: list[Node]
    demultiply: int | None = None
    # A pipeline is called like a model. A MediaPipe graph has timestamps, and lives as long as a client's stream.
    is_pipeline: bool = False
    # These name the parts of its files that have no effect.
    warnings: list[str] = field(default_factory=list)

    @property
    def models(self) -> set[str]:
        return {node.call.name for node in self.nodes if isinstance(node.call, ModelCall)}

    @property
    def handlers(self) -> set[Path]:
        return {node.call.path for node in self.nodes if isinstance(node.call, PythonCall)}
