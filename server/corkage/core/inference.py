"""The scope that every inference request passes through, whichever protocol it came by."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Self

from corkage.errors import CorkageError, InvalidRequest, Overloaded, short_repr
from corkage.repository.registry import ModelRegistry, Replica
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.servables.interface import (
    FINAL_RESPONSE,
    TIMESTAMP,
    WANTS_EMPTY_FINAL_RESPONSE,
    InferRequest,
    InferResponse,
    StreamItem,
)
from corkage.servables.outputs import check_wanted, select
from corkage.telemetry.calls import note_model
from corkage.telemetry.counters import CallLabels, Counters
from corkage.tensors.parameters import Parameters
from corkage.tensors.shared_memory import Region, SharedMemoryRegistry
from corkage.tensors.tensor import Tensor


class Call:
    """One inference request, from its first byte until its answer is ready to be encoded.

    It resolves the version once and leases it. When it finishes, it counts and traces the outcome, ends the lease,
    and gives back the request's bytes.
    """

    def __init__(
        self, registry: ModelRegistry, regions: SharedMemoryRegistry, labels: CallLabels, memory: ByteReservation
    ) -> None:
        self._registry, self._regions, self.labels, self.memory = registry, regions, labels, memory
        # These are as the client wrote them. Set early, they let a request that cannot be read count as a failure.
        self.name = self.version = ""
        self.replica: Replica | None = None
        self._request: InferRequest | None = None
        self._claimed_regions: dict[str, Region] = {}
        self._started, self._is_in_session, self._is_finished = time.monotonic(), False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.finish(error)

    async def acquire(self) -> Replica:
        if not self.replica:
            self.replica = await self._registry.acquire(self.name, self.version)
            return self.replica
        name, version = self.replica.loaded.settings.name, str(self.replica.loaded.version)
        if self.name != name or self.version not in ("", "0", version):
            raise InvalidRequest(
                f"Invalid model name or version - Expected: {name!r} version {version}, as the stream began; "
                f"Actual: {short_repr(self.name)} version {short_repr(self.version)}"
            )
        return self.replica

    def join_session(self, replica: Replica) -> None:
        """The session holds the lease and counts the graph's run, for all calls of its stream."""
        if self.replica:
            self.replica.release()
        self.replica, self._is_in_session = replica, True

    async def infer(self, request: InferRequest) -> InferResponse:
        servable = (await self.prepare(request)).servable
        parameters = {TIMESTAMP: request.timestamp()} if servable.has_timestamps else None
        outputs = await self._selected(await servable.infer(request), request, is_whole=True)
        return await self._response(request, outputs, parameters)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Any number of responses to one request. The servable advances only as they are taken."""
        async with aclosing((await self.prepare(request)).servable.stream(request)) as items:
            async for item in items:
                if response := await self.respond(item):
                    yield response

    async def prepare(self, request: InferRequest) -> Replica:
        """Checks what the request asks of the servable, and fetches its inputs from shared memory."""
        assert self.replica
        self._request, self._started = request, time.monotonic()
        request.labels, request.memory = self.labels, self.memory
        if request.signature_name:
            self.replica.servable.signature.require(request.signature_name)
        if request.outputs:
            check_wanted(request.outputs, self.replica.servable)
        if shared := request.shared:
            regions, claimed = self._regions, self._regions.claim(shared)
            self._claimed_regions = claimed
            self.memory.take(size := sum(each.place.size for each in shared.inputs))
            request.inputs += await offload_if_large(size, lambda: [regions.read(i, claimed) for i in shared.inputs])
        return self.replica

    async def respond(self, item: StreamItem) -> InferResponse | None:
        """A final item finishes the call, so that a slow reader of its last response holds no lease."""
        request, response = item.request, None
        outputs = await self._selected(item.outputs, request, is_whole=False)
        # OVMS's clients take every response for an output, so one that only marks the end has to be asked for.
        if outputs or (item.is_final and request.parameters.get(WANTS_EMPTY_FINAL_RESPONSE)):
            timestamp = {} if item.timestamp is None else {TIMESTAMP: item.timestamp}
            response = await self._response(request, outputs, {FINAL_RESPONSE: item.is_final, **timestamp})
        if item.is_final:
            self.finish(None)
        return response

    async def _selected(self, outputs: list[Tensor], request: InferRequest, *, is_whole: bool) -> list[Tensor]:
        assert self.replica
        arguments = outputs, request.outputs, self.replica.servable, is_whole
        ranks_classes = request.outputs and any(wanted.classes for wanted in request.outputs)
        return await asyncio.to_thread(select, *arguments) if ranks_classes else select(*arguments)

    async def _response(
        self, request: InferRequest, outputs: list[Tensor], parameters: Parameters | None
    ) -> InferResponse:
        assert self.replica
        response = InferResponse(self.name, str(self.replica.loaded.version), request.id, outputs, parameters)
        if request.shared:
            places, claimed = request.shared.outputs, self._claimed_regions
            tensors = [tensor for tensor in outputs if tensor.name in places]
            response.places = await offload_if_large(
                sum(tensor.nbytes for tensor in tensors),
                lambda: {tensor.name: self._regions.write(tensor, places[tensor.name], claimed) for tensor in tensors},
            )
        if parameters and outputs:
            self.replica.counters.events["responses", self.labels] += 1
        return response

    def finish(self, error: BaseException | None) -> None:
        """Only the first outcome counts. An error that is not an Exception means that the client has left."""
        if self._is_finished:
            return
        entered_graph = bool(self._request and self._request.entered_graph)
        self._is_finished, self._request = True, None
        self.memory.add(-self.memory.size)
        if entered_graph and isinstance(error, Overloaded):
            error.may_have_run()
        if self.replica:
            note_model(self.replica.loaded.settings.name, self.replica.loaded.version)
            self._count(self.replica.counters, error, entered_graph)
            if not self._is_in_session:
                self.replica.release()
        elif isinstance(error, CorkageError):
            with suppress(CorkageError):
                note_model(self.name, version := self._registry.find(self.name, self.version).version)
                self._count(self._registry.counters[self.name, version], error, entered_graph)

    def _count(self, counters: Counters, error: BaseException | None, entered_graph: bool) -> None:
        took = time.monotonic() - self._started
        (counters.failed if error else counters.succeeded)[self.labels].add(took)
        if entered_graph and not self._is_in_session:
            counters.graph_runs[self.labels].add(took)
        if isinstance(error, Exception):
            counters.events["graph_error" if entered_graph else "requests_rejected", self.labels] += 1
