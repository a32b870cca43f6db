"""A graph as the executor takes it. Both file formats are translated into this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# The name of the demultiplexer when a pipeline splits the request itself.
REQUEST = "request"
# As a count of branches: however many rows there are.
DYNAMIC = -1


class Binding(NamedTuple):
    """A tensor as a node or a client names it, and the stream that carries it."""

    name: str
    stream: str


class ModelCall(NamedTuple):
    name: str
    version: str = ""


class PythonCall(NamedTuple):
    path: Path
    kwargs: dict[str, Any]
    # Those that differ from the graph's own.
    settings: dict[str, Any]
    may_yield: bool = False


@dataclass(eq=False)
class Node:
    name: str
    call: ModelCall | PythonCall
    inputs: list[Binding]
    outputs: list[Binding]
    # Sets of input positions. The node runs when one set has all that it will get for a timestamp. Default: one of all.
    sync_sets: list[list[int]] = field(default_factory=list)
    # Splits each output along its first axis, which makes branches of all that follows.
    demultiply: int | None = None
    # The demultiplexer whose branches are stacked again before this node runs.
    gather: str | None = None


@dataclass
class Graph:
    inputs: list[Binding]
    outputs: list[Binding]
    nodes: list[Node]
    demultiply: int | None = None
    # A pipeline is called like a model. A MediaPipe graph has timestamps, and lives as long as a client's stream.
    is_pipeline: bool = False

    @property
    def models(self) -> set[str]:
        return {node.call.name for node in self.nodes if isinstance(node.call, ModelCall)}

    @property
    def handlers(self) -> set[Path]:
        return {node.call.path for node in self.nodes if isinstance(node.call, PythonCall)}
