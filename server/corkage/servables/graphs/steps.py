"""What a node does with one set of inputs."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing
from dataclasses import replace
from typing import Protocol

from corkage.errors import CorkageError, InferenceFailed, LoadError, NotFound, NotLoaded
from corkage.servables.auto_shape import AutoShapeServable
from corkage.servables.graphs.description import ModelCall, Node
from corkage.servables.graphs.port_types import NodePorts
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.python.servable import PythonServable
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import ANY_SHAPE
from corkage.tensors.tensor import Tensor


class Leased(Protocol):
    servable: Servable


# From a name and a version. The graph is handed this, and knows nothing else of the repository.
Lease = Callable[[str, str], AbstractContextManager[Leased]]
# One place for each of the node's outputs. None where it gave nothing.
Results = list[Tensor | None]


class Step(Protocol):
    def ports(self) -> NodePorts: ...

    def run(self, inputs: list[Tensor], parameters: Parameters) -> AsyncGenerator[Results, None]: ...


class ModelStep:
    """Leases its model anew for each call, so it shares batches with other callers and follows reloads."""

    def __init__(self, node: Node, call: ModelCall, lease: Lease) -> None:
        self._node, self._call, self._lease = node, call, lease

    def ports(self) -> NodePorts:
        try:
            with self._lease(*self._call) as leased:
                servable = leased.servable
        except CorkageError as error:
            raise LoadError(f"node {self._node.name!r} cannot use {self._call.name!r}: {error}") from None
        sides = servable.inputs, servable.outputs
        if isinstance(servable, AutoShapeServable):
            return NodePorts(*(Ports(replace(port, shape=ANY_SHAPE) for port in side) for side in sides))
        return NodePorts(*sides)

    async def run(self, inputs: list[Tensor], parameters: Parameters) -> AsyncGenerator[Results, None]:
        try:
            lease = self._lease(*self._call)
        except NotFound as error:
            # The client named a graph that exists.
            raise NotLoaded(str(error)) from None
        with lease as leased:
            ports = leased.servable.outputs
            outputs = await leased.servable.infer(InferRequest(*self._call, inputs, (), parameters))
        by_name = {tensor.name: tensor for tensor in outputs}
        yield [by_name.get(port.name if (port := ports.find(name)) else name) for name, _ in self._node.outputs]


class PythonStep:
    def __init__(self, node: Node, servable: PythonServable, *, may_yield: bool, may_give_more: bool) -> None:
        self._names = [name for name, _ in node.outputs]
        self._servable, self._may_yield, self._may_give_more = servable, may_yield, may_give_more

    def ports(self) -> NodePorts:
        return NodePorts(self._servable.inputs, self._servable.outputs)

    async def run(self, inputs: list[Tensor], parameters: Parameters) -> AsyncGenerator[Results, None]:
        async with aclosing(self._servable.results(inputs, parameters)) as results:
            async for outputs, was_yielded in results:
                if was_yielded and not self._may_yield:
                    raise InferenceFailed("Python code failed - it yields, which needs a graph node with LOOPBACK")
                by_name = {tensor.name: tensor for tensor in outputs}
                if not self._may_give_more and (stray := by_name.keys() - self._names):
                    raise InferenceFailed(
                        f"Python code failed - it gave {min(stray)!r}, but the node's outputs are {self._names}"
                    )
                yield [by_name.get(name) for name in self._names]
