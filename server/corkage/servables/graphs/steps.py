"""What a node does with one set of inputs."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from corkage.errors import InferenceFailed, NotKnown, NotLoaded
from corkage.servables.graphs.description import ModelCall, Node
from corkage.servables.interface import InferRequest
from corkage.servables.python.servable import PythonServable
from corkage.telemetry.node_timer import note_wait
from corkage.tensors.tensor import Tensor

# There is one place for each of the node's outputs, with None where it gave nothing.
Results = list[Tensor | None]


class Step(Protocol):
    """A node's model or handler. The request has the node's inputs, and the parameters of the client's request."""

    def run(self, request: InferRequest) -> AsyncGenerator[Results, None]: ...


class ModelStep:
    """Leases its model for each request, so it shares batches with other callers and follows reloads."""

    def __init__(self, node: Node, call: ModelCall) -> None:
        self._node, self._call = node, call

    async def run(self, request: InferRequest) -> AsyncGenerator[Results, None]:
        assert request.models
        started = time.monotonic()
        try:
            leased = await request.models.acquire(*self._call)
        except NotKnown as error:
            # The client named a graph that exists, so it is not told that its model is unknown.
            raise NotLoaded(str(error)) from None
        try:
            note_wait(time.monotonic() - started)
            ports = leased.servable.outputs
            outputs = await leased.infer(replace(request, model_name=self._call.name))
        finally:
            leased.release()
        by_name = {tensor.name: tensor for tensor in outputs}
        yield [by_name.get(port.name if (port := ports.find(name)) else name) for name, _ in self._node.outputs]


class PythonStep:
    def __init__(self, node: Node, servable: PythonServable, *, may_yield: bool, may_give_more: bool) -> None:
        self._names = [name for name, _ in node.outputs]
        self._servable, self._may_yield, self._may_give_more = servable, may_yield, may_give_more

    async def run(self, request: InferRequest) -> AsyncGenerator[Results, None]:
        async with aclosing(self._servable.results(request.inputs, request)) as results:
            async for outputs, was_yielded in results:
                if was_yielded and not self._may_yield:
                    raise InferenceFailed("Python code failed - it yields, which needs a graph node with LOOPBACK")
                by_name = {tensor.name: tensor for tensor in outputs}
                if not self._may_give_more and (stray := by_name.keys() - self._names):
                    raise InferenceFailed(
                        f"Python code failed - it gave {min(stray)!r}, but the node's outputs are {self._names}"
                    )
                yield [by_name.get(name) for name in self._names]
