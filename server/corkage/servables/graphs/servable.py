"""A graph as a servable."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from corkage.config.model_settings import ModelSettings
from corkage.errors import InferenceFailed, LoadError
from corkage.servables.graphs.description import Graph, ModelCall, Node, PythonCall
from corkage.servables.graphs.execution import GraphExecution
from corkage.servables.graphs.port_types import NodePorts, UntypedGraph, untyped_ports
from corkage.servables.graphs.steps import ModelStep, Step, run_handler
from corkage.servables.graphs.topology import Topology
from corkage.servables.inputs import in_port_order
from corkage.servables.interface import InferRequest, Servable, Session, StreamItem
from corkage.servables.python.instance import Code
from corkage.servables.python.servable import PythonServable, Surroundings
from corkage.telemetry.counters import Counters, NodeCounts, ServableKind
from corkage.tensors.tensor import Tensor


class GraphServable(Servable):
    """Its own ports are only names, and each node checks what reaches it. The repository works out their types."""

    def __init__(self, topology: Topology, handlers: dict[Node, PythonServable]) -> None:
        self._topology, self._graph, self._handlers = topology, topology.graph, handlers
        self.platform, self.rt_info = "Pipeline" if self._graph.is_pipeline else "Graph", {}
        self.warnings = [f"node {node.name!r}: {text}" for node, each in handlers.items() for text in each.warnings]
        self.warnings += self._graph.warnings
        self.has_timestamps = self.streams_timestamps = not self._graph.is_pipeline
        self.kind = ServableKind.PIPELINE if self._graph.is_pipeline else ServableKind.GRAPH
        self._counters = Counters()
        self._steps: dict[Node, Step] = {}
        for node in topology.nodes:
            if isinstance(node.call, ModelCall):
                self._steps[node] = ModelStep(node, node.call)
                continue
            if handlers[node].is_streaming and not node.call.may_yield:
                raise LoadError(
                    f"node {node.name!r} yields, which needs a graph.pbtxt node with LOOPBACK on both sides"
                )
            self.is_streaming |= node.call.may_yield
            self._steps[node] = partial(run_handler, node, node.call, handlers[node])
        has_branches = {self._graph.demultiply, *(node.demultiply for node in topology.nodes)} != {None}
        # A group that meets a fault is run again one by one, which users' code might notice.
        self._takes_groups = not has_branches and not handlers
        self.inputs, self.outputs = untyped_ports(self._graph.inputs), untyped_ports(self._graph.outputs)
        self.untyped = UntypedGraph(topology, {n: NodePorts(each.inputs, each.outputs) for n, each in handlers.items()})

    @classmethod
    async def start(
        cls,
        settings: ModelSettings,
        graph: Graph,
        sources: dict[str, bytes],
        journal: str | None,
        surroundings: Surroundings,
    ) -> "GraphServable":
        topology = Topology(graph)
        handlers: dict[Node, PythonServable] = {}

        async def start_handler(node: Node, call: PythonCall) -> None:
            label, code = f"{settings.name!r}, node {node.name!r}", Code(call.path, sources, call.kwargs, journal)
            try:
                if str(call.path) not in sources:
                    raise LoadError(f"{call.path} does not exist")
                own = settings.model_copy(update=call.settings)
                handlers[node] = await PythonServable.start(label, code, own, surroundings)
            except LoadError as error:
                raise type(error)(f"node {node.name!r}: {error}", details=error.details) from None

        try:
            starts = [start_handler(node, node.call) for node in graph.nodes if isinstance(node.call, PythonCall)]
            for failure in await asyncio.gather(*starts, return_exceptions=True):
                if failure:
                    raise failure
            return cls(topology, handlers)
        except BaseException:
            await asyncio.gather(*(handler.close() for handler in handlers.values()))
            raise

    def open_session(self) -> Session | None:
        return None if self._graph.is_pipeline else self._session()

    def _session(self) -> Session:
        return GraphExecution(
            self._topology, self._steps, self.inputs, self._counters, has_generators=self.is_streaming
        )

    async def _replies_to(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        session = self._session()

        async def feed() -> None:
            try:
                await session.send(request)
            finally:
                session.end_input()

        # This runs in a task, since inputs that are outputs too wait for the replies to be read.
        feeding = asyncio.create_task(feed())
        try:
            async for reply in session.items():
                yield reply
            await feeding
        finally:
            feeding.cancel()
            session.close()

    async def infer(self, request: InferRequest) -> list[Tensor]:
        """The first packet of each output."""
        in_port_order(request.inputs, self.inputs)
        outputs: dict[str, Tensor] = {}
        started = time.monotonic()
        async with aclosing(self._replies_to(request)) as replies:
            async for reply in replies:
                for tensor in reply.outputs:
                    outputs.setdefault(tensor.name, tensor)
                if self.is_streaming and len(outputs) == len(self.outputs):
                    # Nobody will read the rest. Without a generator, nodes that lead to no output still get to finish.
                    self._counters.count_run([(0, 1)], rows=1, took=time.monotonic() - started)
                    break
        if missing := [port.name for port in self.outputs if port.name not in outputs]:
            raise InferenceFailed(
                f"Inference failed - the graph gave nothing for {', '.join(missing)}. A single call needs every "
                "output; a stream does not"
            )
        return list(outputs.values())

    def most_members(self, inputs: Sequence[Tensor]) -> int:
        steps = self._steps.values() if self._takes_groups else ()
        return min([step.most_members for step in steps if isinstance(step, ModelStep)], default=1)

    def stream(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        return super().stream(request) if self._graph.is_pipeline else self._replies_to(request)

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        for node in self._topology.nodes:
            counters.nodes.setdefault(node.name, NodeCounts())

    def describe(self) -> dict[str, Any]:
        def described(node: Node) -> dict[str, Any]:
            call = node.call
            if isinstance(call, ModelCall):
                runs = {"model": call.name, "version": call.version}
            else:
                runs = {"handler": call.path.name, **self._handlers[node].describe()["properties"]}
            streams = {"inputs": dict(node.inputs), "outputs": dict(node.outputs)}
            return {"name": node.name, **runs, **streams, "demultiplies": node.demultiply is not None}

        return {
            "backend": "graph",
            "backend_reason": "it is a graph",
            # The models that it uses have devices of their own.
            "execution_devices": ["CPU"] if self._handlers else [],
            "properties": {},
            "graph_inputs": dict(self._graph.inputs),
            "graph_outputs": dict(self._graph.outputs),
            "nodes": list(map(described, self._topology.nodes)),
        }

    async def close(self) -> None:
        await asyncio.gather(*(handler.close() for handler in self._handlers.values()))
