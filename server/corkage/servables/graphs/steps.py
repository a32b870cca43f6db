"""What a node does with one set of inputs."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from corkage.errors import InferenceFailed, NotKnown, NotLoaded
from corkage.scheduling.members import Apart, share_of
from corkage.servables.graphs.description import ModelCall, Node, PythonCall
from corkage.servables.interface import InferRequest
from corkage.servables.python.servable import PythonServable
from corkage.telemetry.node_timer import note_wait
from corkage.tensors.tensor import Tensor

# There is one place for each of the node's outputs, with None where it gave nothing.
Results = list[Tensor | None]
# This runs a node's model or handler. The request has the node's inputs, and the parameters of the client's request.
Step = Callable[[InferRequest], AsyncGenerator[Results, None]]


class ModelStep:
    """Leases the model for each request, so it shares batches with other callers and follows reloads."""

    def __init__(self, node: Node, call: ModelCall) -> None:
        self._node, self._call = node, call
        # This is how many the model would have taken as one when it was last called.
        self.most_members = 1

    async def __call__(self, request: InferRequest) -> AsyncGenerator[Results, None]:
        assert request.models
        started = time.monotonic()
        try:
            leased = await request.models.acquire(*self._call)
        except NotKnown as error:
            # The client named a graph that exists, so it is not told that its model is unknown.
            raise NotLoaded(str(error)) from None
        try:
            note_wait(time.monotonic() - started)
            ports, request.model_name = leased.servable.outputs, self._call.name
            self.most_members = leased.servable.most_members(share_of(request.inputs, request.members))
            if request.members > self.most_members:
                raise Apart
            outputs = await leased.infer(request)
        except Apart:
            # What a node has given each member is not the graph's answer.
            raise Apart from None
        finally:
            leased.release()
        by_name = {tensor.name: tensor for tensor in outputs}
        yield [by_name.get(port.name if (port := ports.find(name)) else name) for name, _ in self._node.outputs]


async def run_handler(
    node: Node, call: PythonCall, handler: PythonServable, request: InferRequest
) -> AsyncGenerator[Results, None]:
    names = [name for name, _ in node.outputs]
    async with aclosing(handler.results(request.inputs, request)) as results:
        async for outputs, was_yielded in results:
            if was_yielded and not call.may_yield:
                raise InferenceFailed("Python code failed - it yields, which needs a graph node with LOOPBACK")
            by_name = {tensor.name: tensor for tensor in outputs}
            if not call.may_give_more and (stray := by_name.keys() - names):
                raise InferenceFailed(
                    f"Python code failed - it gave {min(stray)!r}, but the node's outputs are {names}"
                )
            yield [by_name.get(name) for name in names]
