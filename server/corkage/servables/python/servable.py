"""Users' Python code as a servable."""

import asyncio
import time
from collections.abc import AsyncGenerator, Hashable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, cast

from corkage.config.kind_settings import DynamicBatching
from corkage.config.model_settings import ModelSettings
from corkage.errors import InvalidRequest, LoadError, QueueFull
from corkage.runtime.threads import run_blocking
from corkage.scheduling.asynchronous import TaskScheduler
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.members import share_of
from corkage.servables.inputs import InputPreparer, in_name_order, in_port_order
from corkage.servables.interface import InferRequest, Servable, StreamItem
from corkage.servables.python.declarations import INVOCATION, LibraryTraits
from corkage.servables.python.environment import check_environment
from corkage.servables.python.instance import AnswerQuestion, Code, HandlerInstance, RunningGenerator
from corkage.servables.python.ports import checked_outputs, declared_ports
from corkage.telemetry.counters import Counters
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

# An async handler has this many calls under way in each process, unless `nireq` says otherwise.
_ASYNC_CALLS = 32
_MOST_ASYNC_CALLS = 1024


class Surroundings(NamedTuple):
    """What Python code needs of the server that runs it."""

    max_request_bytes: int
    answer_question: AnswerQuestion


class PythonServable(Servable):
    """Runs a handler in one or more processes of its own, behind the same kind of queue as a model has."""

    streams_timestamps = True

    def __init__(
        self, instances: list[HandlerInstance], traits: dict[str, Any], settings: ModelSettings, max_request_bytes: int
    ) -> None:
        self._instances, self._max_queue_size = instances, settings.max_queue_size
        self._python, self._python_version = settings.python, traits["python_version"]
        self._takes_parameters, self.is_streaming = traits["takes_parameters"], traits["yields"]
        self.rt_info, self.warnings = {}, []
        self._library = LibraryTraits(*traits["library"]) if traits["library"] else None
        self.platform = self._library.name if self._library else "Python"
        self.engine_streams = len(instances)
        self.slots = len(instances) * _calls_at_once(settings, is_async=traits["is_async"])
        self.inputs, self.outputs = (declared_ports(traits[side], self.warnings) for side in ("inputs", "outputs"))
        self.output_labels = traits["classes"]
        self._policy = policy = self._batch_policy(settings)
        if policy:
            self.batching = policy.settings
            self.warnings += policy.warnings
        accepted = policy.accepted if policy else self.inputs
        preparer = InputPreparer(accepted, settings, max_request_bytes)
        self._preparer = preparer if traits["inputs"] is not None else None
        if settings.resize.mode == "letterbox" and (self.is_streaming or not self.outputs):
            raise LoadError("resize: letterbox adds an output, so it needs declared_outputs and a handler that returns")
        self._declared_outputs, self.outputs = self.outputs, preparer.with_letterboxes(self.outputs)
        self._scheduler = TaskScheduler([self._execute] * self.slots, settings.max_queue_size, policy)
        self._counters = Counters()

    def _batch_policy(self, settings: ModelSettings) -> BatchPolicy | None:
        if library := self._library:
            return self._library_policy(library, settings.dynamic_batching)
        if not settings.dynamic_batching:
            return None
        if self.is_streaming:
            raise LoadError("dynamic_batching cannot be used with a handler that yields")
        if not self.inputs:
            raise LoadError("dynamic_batching needs to know the inputs; give the handler declared_inputs")
        return BatchPolicy(settings.dynamic_batching, self.inputs, self.outputs, "declare it with -1 there")

    def _library_policy(self, library: LibraryTraits, asked: DynamicBatching | None) -> BatchPolicy | None:
        """Callers share batches unasked, but only where the model's rows have proved independent."""
        if library.objection:
            self.warnings += [f"it runs without dynamic_batching, because {library.objection}"] * bool(asked)
            return None
        if not (asked or library.batch_rows):
            return None
        if asked and asked.padding:
            raise LoadError("dynamic_batching: nothing shows that padding keeps this model's answers; leave it out")
        return BatchPolicy(asked or DynamicBatching(max_batch_size=library.batch_rows), self.inputs, self.outputs)

    @classmethod
    async def start(
        cls, label: str, code: Code, settings: ModelSettings, surroundings: Surroundings
    ) -> "PythonServable":
        lacks = await run_blocking(lambda: check_environment(settings.python, code.served_file))
        instances = [
            HandlerInstance(label, code, settings, surroundings.answer_question) for _ in range(settings.instances)
        ]
        try:
            started = await asyncio.gather(*(instance.start() for instance in instances), return_exceptions=True)
            for outcome in started:
                if isinstance(outcome, LoadError):
                    raise type(outcome)("; ".join([str(outcome), *lacks]), details=outcome.details)
                if isinstance(outcome, BaseException):
                    raise outcome
            servable = cls(instances, instances[0].traits, settings, surroundings.max_request_bytes)
        except BaseException:
            await asyncio.gather(*(instance.close() for instance in instances))
            raise
        servable.warnings += lacks
        return servable

    async def infer(self, request: InferRequest) -> list[Tensor]:
        if INVOCATION in request.parameters:
            return await self._invoke(request)
        by_name = in_name_order(request.inputs)
        # A model that knows no names for its columns may go by their order, so that has to be the caller's.
        result = await self._start(list(request.inputs) if self._library else by_name, request)
        if isinstance(result, RunningGenerator):
            result.close()
            raise InvalidRequest(
                f"{request.model_name!r} streams its answer - call ModelStreamInfer, or POST .../infer_stream"
            )
        return result

    async def _invoke(self, request: InferRequest) -> list[Tensor]:
        """The body goes to MLflow as it is, past the ports and in a batch of its own."""
        if not (self._library and self._library.answers_invocations):
            raise InvalidRequest(f"{request.model_name!r} is no MLflow model - call /v2/models/NAME/infer")
        if [(each.datatype, each.shape) for each in request.inputs] != [("BYTES", (1,))]:
            raise InvalidRequest(f"Invalid parameter {INVOCATION} - it belongs to the route /invocations")
        outputs: list[Tensor] = await self._scheduler.run(request.inputs, request.parameters, company=object())
        return outputs

    def most_members(self, inputs: Sequence[Tensor]) -> int:
        if self._policy and self._preparer and self._preparer.takes_groups_of(inputs):
            return self._policy.most_members(in_port_order(inputs, self.inputs))
        return 1

    async def stream(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        timestamp = request.timestamp()
        by_name = in_name_order(request.inputs)
        inputs = list(request.inputs) if self._library else by_name
        async with aclosing(self.results(inputs, request)) as results:
            async for outputs, was_yielded in results:
                yield StreamItem(request, outputs, not was_yielded, timestamp)
                if not was_yielded:
                    return
                timestamp += 1
        yield StreamItem(request, [], True, timestamp)

    async def results(
        self, inputs: list[Tensor], request: InferRequest
    ) -> AsyncGenerator[tuple[list[Tensor], bool], None]:
        """What the handler returns or each thing that it yields, and whether it was yielded."""
        result = await self._start(inputs, request)
        if not isinstance(result, RunningGenerator):
            yield result, False
            return
        try:
            while (outputs := await self._next_of(result)) is not None:
                yield checked_outputs(outputs, self._declared_outputs), True
        finally:
            result.close()

    async def _next_of(self, generation: RunningGenerator) -> list[Tensor] | None:
        """The scheduler has counted the call that made the generator, in which none of its code ran."""
        started = time.monotonic()
        try:
            return await generation.next()
        finally:
            self._counters.computed.seconds += time.monotonic() - started

    async def _start(self, inputs: list[Tensor], request: InferRequest) -> list[Tensor] | RunningGenerator:
        letterboxes: list[Tensor] = []
        if self._preparer:
            first, letterboxes = await self._preparer.accept(share_of(inputs, request.members), request.memory)
            inputs = first if request.members == 1 else in_port_order(inputs, self.inputs)
            inputs = [tensor.renamed(port.name) for tensor, port in zip(inputs, self.inputs, strict=True)]
        parameters = request.parameters
        # A handler sees one set of parameters for a whole batch.
        company: Hashable = None
        if self._takes_parameters and self.batching:
            company = frozenset(map(repr, parameters.items()))
        if not self.inputs.are_typed:
            company = company, *(each.datatype for each in inputs)
        result: list[Tensor] | RunningGenerator = await self._scheduler.run(
            inputs, parameters, company, members=request.members, absences=request.absences
        )
        return result if isinstance(result, RunningGenerator) else result + letterboxes

    async def _execute(
        self, inputs: Sequence[Tensor], parameters: Parameters, unwanted: asyncio.Future[None]
    ) -> list[Tensor] | RunningGenerator:
        """Each instance has its share of the slots, so one has room for the request, though it may have generators."""
        instances = self._instances
        if sum([each.generations for each in instances]) >= self._max_queue_size:
            raise QueueFull(f"Exceeds maximum queue size - {self._max_queue_size} answers are being streamed")
        instance = min(instances, key=lambda each: (each.executions, not each.is_ready, each.generations))
        result = await instance.execute(inputs, parameters if self._takes_parameters else {}, unwanted)
        is_exempt = isinstance(result, RunningGenerator) or (self._library and INVOCATION in parameters)
        return result if is_exempt else checked_outputs(cast(list[Tensor], result), self._declared_outputs)

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        self._scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        library = self._library
        objection = library and (library.objection or "it has code of its own, and dynamic_batching is not set")
        unbatched = "" if self._policy else f", without batches, because {objection}"
        return {
            "backend": library.name.lower() if library else "python",
            "backend_version": library.version if library else self._python_version,
            "backend_reason": f"the file runs in its own library{unbatched}" if library else "it is Python code",
            "execution_devices": [library.device if library else "CPU"],
            **({"answers_invocations": True} if library and library.answers_invocations else {}),
            "properties": {
                "instances": len(self._instances),
                "restarts": sum(each.restarts for each in self._instances),
                **({"python": self._python} if self._python else {}),
            },
        }

    async def close(self) -> None:
        await asyncio.gather(*(instance.close() for instance in self._instances))


def _calls_at_once(settings: ModelSettings, *, is_async: bool) -> int:
    if not is_async:
        if settings.nireq:
            raise LoadError("nireq does not apply to Python code that is not async; instances sets its processes")
        return 1
    # A batch forms only while requests wait, which they hardly would with many free slots.
    return min(settings.nireq, _MOST_ASYNC_CALLS) or (1 if settings.dynamic_batching else _ASYNC_CALLS)
