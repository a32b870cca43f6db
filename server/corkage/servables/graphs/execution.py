"""The executor: one run of a graph, for a single request or for a client's whole stream.

Packets flow along streams in the order of their timestamps. A stream is *settled* up to the timestamp at or below
which no more will come. A node runs for a timestamp once each of its inputs has a packet there or is settled past it.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from corkage.errors import CorkageError, InferenceFailed, InvalidRequest, NoBranches, QueueFull
from corkage.servables.graphs import branches
from corkage.servables.graphs.branches import Value
from corkage.servables.graphs.description import Node
from corkage.servables.graphs.steps import Results, Step
from corkage.servables.graphs.topology import Topology
from corkage.servables.inputs import by_port
from corkage.servables.interface import TIMESTAMP, InferRequest, Session, StreamItem
from corkage.telemetry import traces
from corkage.telemetry.counters import Counters
from corkage.telemetry.node_timer import NodeTimer
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor

# A writer pauses when a busy reader, or the client, is this far behind.
_BACKLOG = 4
# A reader that waits for another input cannot be waited for, since that input may come only after this one.
_MOST_UNPAIRED = 1024


@dataclass(slots=True)
class PacketOrigin:
    """A request, with a count of the packets that stem from it and are not yet used up."""

    request: InferRequest
    timestamp: int
    entered_at: float
    pending: int = 1


class Packet(NamedTuple):
    timestamp: int
    value: Value
    origin: PacketOrigin
    # This many bytes are charged to its request until the packet is used up.
    size: int = 0
    written_at: float = 0


class GraphExecution(Session):
    """Moves packets from the requests that are sent in, through the nodes, to the items that come out."""

    def __init__(
        self, topology: Topology, steps: Mapping[Node, Step], inputs: Ports, counters: Counters, *, has_generators: bool
    ) -> None:
        self._topology, self._steps, self._has_generators = topology, steps, has_generators
        self._inputs, self._counters = inputs, counters
        self._settled: dict[str, float] = dict.fromkeys(topology.producers, -math.inf)
        self._queues: dict[Node, list[deque[Packet]]] = {
            node: [deque() for _ in node.inputs] for node in topology.nodes
        }
        self._busy: dict[Node, asyncio.Task[None]] = {}
        # A packet without a value marks the end of its request.
        self._outbox: deque[Packet] = deque()
        self._failure: Exception | None = None
        self._input_ended = False
        self._changed = asyncio.Event()
        # A node's task is started by another node's, whose span must not become its parent.
        self._trace = traces.PARENTS.get()

    async def send(self, request: InferRequest) -> None:
        given = by_port(request.inputs, self._inputs)
        if not given:
            raise InvalidRequest(f"Invalid number of inputs - Expected: some of {self._inputs}; Actual: 0")
        streams = {self._topology.graph.inputs[index].stream: tensor for index, tensor in given.items()}
        timestamp = request.timestamp()
        latest = max(self._settled[stream] for stream in streams)
        if timestamp <= latest:
            if TIMESTAMP in request.parameters:
                raise InvalidRequest(f"Invalid {TIMESTAMP} - Expected: above {latest}; Actual: {timestamp}")
            # The clock has not moved on, or has been set back.
            timestamp = int(latest) + 1
        values: list[Value] = list(streams.values())
        request.branches = Counter() if request.branches is None else request.branches
        if self._topology.graph.demultiply is not None:
            values = await branches.demultiply(values, self._topology.graph.demultiply, request, self._topology)
        origin, request.entered_graph = PacketOrigin(request, timestamp, time.monotonic()), True
        # A group may yet come apart and enter again, so its call counts it.
        self._counters.events["requests_accepted", request.labels] += request.members == 1
        await self._write(dict(zip(streams, values, strict=True)), timestamp, origin)
        self._use_up(origin)

    def end_input(self) -> None:
        self._input_ended = True
        for _, stream in self._topology.graph.inputs:
            self._settle(stream, math.inf)
        self._changed.set()

    async def items(self) -> AsyncGenerator[StreamItem, None]:
        """Gives one item for each output packet, until the input has ended and all is done. Raises if a node fails."""
        while self._outbox or self._failure or self._busy or not self._input_ended:
            if not self._outbox:
                if self._failure:
                    raise self._failure
                await self._change()
                continue
            timestamp, tensor, origin, size, _ = self._outbox.popleft()
            origin.request.memory.add(-size)
            self._changed.set()
            # Whether a generator has ended by now is a matter of timing, so its end always gets a reply of its own.
            is_final = tensor is None or (origin.pending == 1 and not self._has_generators)
            if is_final:
                members, took = origin.request.members, time.monotonic() - origin.entered_at
                self._counters.count_run([(0, members)], rows=1, took=took, runs=members)
            else:
                self._use_up(origin)
            yield StreamItem(origin.request, [] if tensor is None else [tensor], is_final, timestamp)

    def close(self) -> None:
        for task in self._busy.values():
            task.cancel()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _use_up(self, origin: PacketOrigin) -> None:
        origin.pending -= 1
        if not origin.pending:
            self._outbox.append(Packet(origin.timestamp, None, origin))
            self._changed.set()

    async def _write(
        self, values: Mapping[str, Value], timestamp: int, origin: PacketOrigin, is_new: bool = False
    ) -> None:
        """`is_new` says that the values are tensors which have not been charged to their request yet."""
        readers = [reader for stream in values for reader in self._topology.readers[stream]]
        for stream, value in values.items():
            size, names = value.nbytes if is_new else 0, self._topology.output_names.get(stream, ())
            whole = await branches.gather(value) if names else value
            packets = [(self._queues[node][position], value) for node, position in self._topology.readers[stream]]
            for queue, content in [*packets, *((self._outbox, whole.renamed(name)) for name in names)]:
                if size:
                    origin.request.memory.take(size)
                queue.append(Packet(timestamp, content, origin, size, time.monotonic()))
                origin.pending += 1
        self._changed.set()
        for stream in values:
            self._settle(stream, timestamp)
        for node, position in readers:
            if len(self._queues[node][position]) > _MOST_UNPAIRED:
                self._fail(QueueFull(f"{_MOST_UNPAIRED} packets wait for node {node.name!r} to get its other inputs"))
        while len(self._outbox) > _BACKLOG or any(
            node in self._busy and len(self._queues[node][position]) > _BACKLOG for node, position in readers
        ):
            await self._change()

    def _settle(self, stream: str, timestamp: float) -> None:
        if timestamp > self._settled[stream]:
            self._settled[stream] = timestamp
            for node, _ in self._topology.readers[stream]:
                self._wake(node)

    def _wake(self, node: Node) -> None:
        if node in self._busy or self._failure:
            return
        if self._next_set(node):
            self._busy[node] = asyncio.create_task(self._work(node))
        else:
            self._pass_on_settling(node)

    def _pass_on_settling(self, node: Node) -> None:
        """A node writes nothing earlier than what it may still read."""
        pairs = zip(self._queues[node], node.inputs, strict=True)
        settled = min(queue[0].timestamp - 1 if queue else self._settled[stream] for queue, (_, stream) in pairs)
        for _, stream in node.outputs:
            self._settle(stream, settled)

    def _next_set(self, node: Node) -> list[int]:
        """The positions of the inputs that the node can run on now."""
        queues, ready = self._queues[node], []
        for positions in node.sync_sets or [list(range(len(queues)))]:
            earliest = min((queues[each][0].timestamp for each in positions if queues[each]), default=None)
            if earliest is not None and all(self._settled[node.inputs[each].stream] >= earliest for each in positions):
                ready.append((earliest, [p for p in positions if queues[p] and queues[p][0].timestamp == earliest]))
        return min(ready)[1] if ready else []

    async def _work(self, node: Node) -> None:
        try:
            while positions := self._next_set(node):
                packets = [self._queues[node][position].popleft() for position in positions]
                self._changed.set()
                with traces.span(f"node {node.name}", self._trace):
                    await self._fire(node, [node.inputs[position].name for position in positions], packets)
                for packet in packets:
                    packet.origin.request.memory.add(-packet.size)
                    self._use_up(packet.origin)
                del packets, packet
                self._pass_on_settling(node)
        except NoBranches as error:
            self._fail(error)
        except CorkageError as error:
            self._fail(type(error)(f"{error}; node: {node.name}"))
        except Exception as error:
            self._fail(error)
        finally:
            del self._busy[node]
            self._changed.set()

    async def _fire(self, node: Node, names: list[str], packets: list[Packet]) -> None:
        timestamp, origin = packets[-1].timestamp, packets[-1].origin
        waited = time.monotonic() - max([packet.written_at for packet in packets])
        request, levels = origin.request, len(self._topology.node_levels[node])
        values = [await branches.gather(packet.value, levels) for packet in packets]

        async def results(tensors: list[Tensor]) -> AsyncGenerator[Results, None]:
            inputs = [tensor.renamed(name) for tensor, name in zip(tensors, names, strict=True)]
            with request.memory.part() as memory:
                own = InferRequest(
                    node.name, inputs, (), request.parameters, request.members, memory=memory, models=request.models
                )
                own.absences = request.absences
                # A pipeline holds all its branches at once, while a graph's packets follow one another.
                own.branches = request.branches if self._topology.graph.is_pipeline else None
                timed = NodeTimer(self._counters.nodes[node.name], waited, request.members).over(self._steps[node](own))
                async with aclosing(timed) as outputs:
                    async for each in outputs:
                        yield each

        async def run_once(tensors: list[Tensor]) -> list[Value]:
            (outputs,) = [each async for each in results(tensors)]
            if missing := [name for (name, _), tensor in zip(node.outputs, outputs, strict=True) if tensor is None]:
                raise InferenceFailed(f"Inference failed - the output {missing[0]!r} was not given")
            given = [tensor for tensor in outputs if tensor is not None]
            # A pipeline runs once, so what its nodes give stays charged until the request ends.
            request.memory.take(sum([tensor.nbytes for tensor in given]))
            if node.demultiply is None:
                return given
            return await branches.demultiply(given, node.demultiply, request, node)

        if self._topology.graph.is_pipeline:
            await self._emit(node, await branches.over_branches(values, levels, run_once), timestamp, origin)
            return
        async with aclosing(results(values)) as stream:
            async for outputs in stream:
                timestamp = await self._emit(node, outputs, timestamp, origin) + 1

    async def _emit(self, node: Node, values: list[Value], timestamp: int, origin: PacketOrigin) -> int:
        given = {stream: value for (_, stream), value in zip(node.outputs, values, strict=True) if value is not None}
        # An earlier generator may have counted past this input's timestamp.
        timestamp = int(max([timestamp, *(self._settled[stream] + 1 for stream in given)]))
        await self._write(given, timestamp, origin, is_new=not self._topology.graph.is_pipeline)
        return timestamp

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._changed.set()
        self.close()
