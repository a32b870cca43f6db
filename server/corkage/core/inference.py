"""The scope that every inference request passes through, whichever protocol it came by."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Self, TypeVar

from corkage.errors import (
    CorkageError,
    InferenceFailed,
    InvalidField,
    InvalidRequest,
    NotAllowed,
    NotKnown,
    Overloaded,
    public_error,
    short_repr,
)
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.scheduling.members import Absences, Outcome
from corkage.servables.interface import (
    FINAL_RESPONSE,
    TIMESTAMP,
    WANTS_EMPTY_FINAL_RESPONSE,
    InferRequest,
    InferResponse,
    Servable,
    StreamItem,
)
from corkage.servables.outputs import check_wanted, class_names, select
from corkage.serving.observers import Question
from corkage.serving.registry import Choices, GraphLeases, ModelRegistry
from corkage.serving.replica import Replica
from corkage.serving.resolution import resolve
from corkage.tasks.encoders.embeddings import Embeddings
from corkage.tasks.encoders.rerank import Scores
from corkage.tasks.servable import TaskServable
from corkage.telemetry.calls import note_model
from corkage.telemetry.counters import NO_VERSION, CallLabels, Counters, ServableKind
from corkage.telemetry.run_timer import RunTimer
from corkage.tensors.parameters import SCHEDULING_KEYS, Parameters, timeout_in, whole_number
from corkage.tensors.shared_memory import Region, SharedMemoryRegistry
from corkage.tensors.tensor import Tensor
from corkage_client.wire.parameters import CLASS_NAMES

log = logging.getLogger(__name__)

AnyTask = TypeVar("AnyTask", bound=TaskServable)
Answer = TypeVar("Answer", Embeddings, Scores)


def log_failure(name: str, error: InferenceFailed) -> None:
    """With `public_error`, which logs what nobody expected, this gives every 500 a line in the log."""
    log.error("A request to %r failed: %s", name, " ".join(str(error).split()))


class Call:
    """One inference request, or a group of alike ones, from the first byte until the answer is ready to be encoded.

    It resolves the version once and leases it. When it finishes, it counts and traces the outcome, ends the lease,
    and gives back the request's bytes.
    """

    _request: InferRequest | None = None
    _claimed_regions: dict[str, Region]
    started: float | None = None
    _graph_leases: GraphLeases | None = None
    _is_in_session = _is_finished = False
    # It counts this many requests. If there are several, it knows whose clients have left.
    members = 1
    absences: Absences | None = None

    def __init__(
        self,
        registry: ModelRegistry,
        regions: SharedMemoryRegistry,
        labels: CallLabels,
        memory: ByteReservation,
        tasks_are_guarded: bool,
        choices: Choices,
    ) -> None:
        """The calls of one stream share their `choices`, and so their versions."""
        self._tasks_are_guarded, self._choices = tasks_are_guarded, choices
        self._registry, self._regions, self.labels, self.memory = registry, regions, labels, memory
        # These are as the client wrote them. Set early, they let a request that cannot be read count as a failure.
        self.name = self.version = ""
        self.replica: Replica | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.finish(error)

    async def acquire(self, timeout: int = 0, *, for_handler: bool = False) -> Replica:
        """`timeout` is how many microseconds the request may wait for its model to load, with 0 for no limit."""
        if not self.replica:
            self.replica = await self._registry.acquire(self.name, self.version, self._choices, timeout, for_handler)
            return self.replica
        # A later request of a graph's stream may name the version as the first one did, by its number, or not at all.
        name, version = self.replica.loaded.settings.name, self.replica.loaded.version
        is_as_before = self._choices.get((name, self.version)) == version
        if self.name != name or not (is_as_before or self.version in ("", "0", str(version))):
            raise InvalidRequest(
                f"Invalid model name or version - Expected: {name!r} version {version}, as the stream began; "
                f"Actual: {short_repr(self.name)} version {short_repr(self.version)}"
            )
        return self.replica

    def take_over(self, replica: Replica, name: str, members: int, started: float | None = None) -> None:
        """For members whose version has been found already, in place of `acquire`."""
        self.started, self.absences = started, Absences() if members > 1 else None
        self.name, self.replica, self.members = name, replica.lease(members), members

    def hand_over(self) -> None:
        """Ends it with nothing counted, since other calls have taken its members over."""
        assert self.replica
        self.replica.release(self.members)
        self.replica = self._request = None

    def join_session(self, replica: Replica) -> None:
        """The session holds the lease and counts the graph's run, for all calls of its stream."""
        if self.replica:
            self.replica.release()
        self.replica, self._is_in_session = replica, True

    async def infer(
        self, request: InferRequest, outcome: Outcome | None = None, *, ends_a_stream: bool = False
    ) -> InferResponse:
        """A request that has run in a group which then came apart brings its `outcome`. Only a group raises Apart."""
        if wants_class_names := CLASS_NAMES in request.parameters:
            others = {key: value for key, value in request.parameters.items() if key != CLASS_NAMES}
            request = replace(request, parameters=others)
        servable = await self.prepare(request)
        assert self.replica
        parameters = {TIMESTAMP: request.timestamp()} if servable.has_timestamps else None
        parameters = {FINAL_RESPONSE: True} if ends_a_stream else parameters
        if isinstance(outcome, Exception):
            # The traceback of the very error would hold it, and the request, in a cycle.
            raise (known := public_error(outcome)).reworded(str(known))
        outputs = await self.replica.infer(request) if outcome is None else outcome
        response = await self._response(request, outputs, parameters, is_whole=True)
        if wants_class_names:
            response.parameters = {**(parameters or {}), CLASS_NAMES: class_names(response.outputs, servable)}
        return response

    async def task(self, wanted: type[AnyTask]) -> AnyTask:
        """For the OpenAI-style routes, which ask a task directly and not with tensors."""
        servable = self._start(await self.acquire())
        if isinstance(servable, wanted):
            return servable
        if isinstance(servable, TaskServable):
            where = ", at /v2/models/NAME/infer" * servable.task_name.gives_labels
            raise InvalidField(
                f"Invalid model - {self.name!r} serves {servable.task_name}{where}, not this route", "model"
            )
        raise NotKnown(
            f"Model with requested name is not found - {self.name!r} takes tensors, at /v2/models. Declare a task, "
            "as in --task embeddings, and it either serves that or says why it cannot"
        )

    async def ask(self, method: Callable[..., Awaitable[Answer]], *arguments: object) -> Answer:
        """Calls a method of this call's task, and shows the answer to the observers."""
        assert self.replica
        with RunTimer() as timer:
            answer = await method(*arguments, self.memory, {})
        if self.replica.observers:
            question = Question({}, method.__name__, arguments, self.memory.request_size)
            self.replica.show(question, (), [answer.tensor], timer.seconds)
        return answer

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Any number of responses to one request. The servable advances only as they are taken."""
        async with aclosing((await self.prepare(request)).stream(request)) as items:
            assert self.replica
            is_observed, outputs, timer = bool(self.replica.observers), [], RunTimer()
            while True:
                with timer:
                    if (item := await anext(items, None)) is None:
                        return
                # A servable with observers does not generate, so all its items together are one answer.
                if is_observed:
                    outputs += item.outputs
                    if item.is_final:
                        self.replica.show(Question(request.parameters), request.inputs, outputs, timer.seconds)
                if response := await self.respond(item):
                    yield response

    async def prepare(self, request: InferRequest) -> Servable:
        """Checks what the request asks of the servable, and fetches its inputs from shared memory."""
        assert self.replica
        self._request, servable = request, self._start(self.replica)
        request.labels, request.memory, request.absences = self.labels, self.memory, self.absences
        if self.replica.loaded.info.graph:
            self._graph_leases = GraphLeases(self._registry, self._choices, timeout_in(request.parameters))
            request.models = self._graph_leases
        if request.signature_name:
            servable.signature.require(request.signature_name)
        # OVMS has no task that gives labels, so its key for the OpenAI-style routes says nothing about those.
        if self._tasks_are_guarded and isinstance(servable, TaskServable) and not servable.task_name.gives_labels:
            raise NotAllowed("API_KEY keeps this model to the OpenAI-style routes; CORKAGE_API_KEY guards KServe's too")
        # A graph's parameters are for its own nodes, and may be called anything, as in OVMS.
        if request.parameters and servable.kind in (ServableKind.MODEL, ServableKind.TASK):
            for key in SCHEDULING_KEYS:
                whole_number(request.parameters, key)
        if request.outputs:
            check_wanted(request.outputs, servable)
        if shared := request.shared:
            self._claimed_regions = self._regions.claim(shared)
            self.memory.take(size := sum(each.place.size for each in shared.inputs))
            request.inputs += await offload_if_large(size, self._regions.read_all, shared, self._claimed_regions)
        return servable

    def _start(self, replica: Replica) -> Servable:
        self.started = self.started or time.monotonic()
        note_model(replica.loaded.settings.name, replica.loaded.version)
        return replica.servable

    async def respond(self, item: StreamItem) -> InferResponse | None:
        """A final item finishes the call, so that a slow reader of its last response holds no lease."""
        parameters = {FINAL_RESPONSE: item.is_final, **({} if item.timestamp is None else {TIMESTAMP: item.timestamp})}
        response = await self._response(item.request, item.outputs, parameters, is_whole=False)
        if item.is_final:
            self.finish(None)
        # OVMS's clients take every response for an output, so one that only marks the end has to be asked for.
        is_wanted = response.outputs or (item.is_final and item.request.parameters.get(WANTS_EMPTY_FINAL_RESPONSE))
        return response if is_wanted else None

    async def _response(
        self, request: InferRequest, outputs: list[Tensor], parameters: Parameters | None, *, is_whole: bool
    ) -> InferResponse:
        assert self.replica
        if request.outputs and any(wanted.classes for wanted in request.outputs):
            outputs = await asyncio.to_thread(select, outputs, request.outputs, self.replica.servable, is_whole)
        else:
            outputs = select(outputs, request.outputs, self.replica.servable, is_whole)
        loaded = self.replica.loaded
        response = InferResponse(self.name, str(loaded.version), outputs, parameters, None, loaded.info.outputs.holds)
        if request.shared:
            size = sum(tensor.nbytes for tensor in outputs)
            arguments = outputs, request.shared.outputs, self._claimed_regions
            response.places = await offload_if_large(size, self._regions.write_all, *arguments)
        if parameters and outputs:
            self.replica.counters.events["responses", self.labels] += self.members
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
        if isinstance(error, InferenceFailed):
            log_failure(self.name, error)
        if self._graph_leases:
            self._graph_leases.close()
        if self.replica:
            if self.started is None:
                note_model(self.replica.loaded.settings.name, self.replica.loaded.version)
            self._count(self.replica.counters, error, entered_graph)
            if not self._is_in_session:
                self.replica.release(self.members)
        elif isinstance(error, CorkageError) and self.name in self._registry.records:
            try:
                note_model(self.name, version := resolve(self._registry.records, self.name, self.version))
            except CorkageError:
                # No version can be blamed, so only the console's totals for the name show this failure.
                self._registry.counters[self.name, NO_VERSION].failed[self.labels].add(0)
            else:
                self._count(self._registry.counters[self.name, version], error, entered_graph)

    def _count(self, counters: Counters, error: BaseException | None, entered_graph: bool) -> None:
        took = 0 if self.started is None else time.monotonic() - self.started
        members, failed = self.members, self.members if error else len(self.absences.places) if self.absences else 0
        if failed:
            counters.failed[self.labels].add(took, failed)
        if members > failed:
            counters.succeeded[self.labels].add(took, members - failed)
        if entered_graph and not self._is_in_session:
            counters.graph_runs[self.labels].add(took, members)
            if members > 1:
                counters.events["requests_accepted", self.labels] += members
        if isinstance(error, Exception):
            counters.events["graph_error" if entered_graph else "requests_rejected", self.labels] += members


def most_members(request: InferRequest, servable: Servable, *, is_streaming: bool) -> int:
    """How many requests like this one a call takes as one."""
    if is_streaming and servable.streams_timestamps:
        return 1
    # Triton's classes are ranked in a way that depends on the number of rows.
    return 1 if any(wanted.classes for wanted in request.outputs) else servable.most_members(request.inputs)
