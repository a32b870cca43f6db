"""Users' Python code as a servable."""

import asyncio
import logging
import platform
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from corkage.config.model_settings import ModelSettings
from corkage.errors import InferenceFailed, InvalidRequest, LoadError, QueueFull, suggestion
from corkage.scheduling.asynchronous import TaskScheduler
from corkage.scheduling.batching import BatchPolicy
from corkage.servables.inputs import InputPreparer, in_name_order
from corkage.servables.interface import InferRequest, Servable, StreamItem
from corkage.servables.python.instance import Code, Generation, HandlerInstance
from corkage.telemetry.counters import Counters
from corkage.tensors.element_types import BY_DATATYPE, ElementType
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor

log = logging.getLogger(__name__)


class PythonServable(Servable):
    """Runs a handler in one or more processes of its own, behind the same kind of queue as a model has."""

    platform = "Python"

    def __init__(
        self, instances: list[HandlerInstance], traits: dict[str, Any], settings: ModelSettings, max_request_bytes: int
    ) -> None:
        self._instances, self._max_queue_size = instances, settings.max_queue_size
        self._takes_parameters, self.is_streaming = traits["takes_parameters"], traits["yields"]
        self.rt_info, self.warnings = {}, []
        self.slots = self.engine_streams = len(instances)
        self.inputs, self.outputs = _ports(traits["inputs"], self.warnings), _ports(traits["outputs"], self.warnings)
        policy = self._batch_policy(settings)
        if policy:
            self.batching = policy.settings
            self.warnings += policy.warnings
        accepted = policy.accepted if policy else self.inputs
        preparer = InputPreparer(accepted, settings, max_request_bytes)
        self._preparer = preparer if traits["inputs"] is not None else None
        if settings.resize.mode == "letterbox" and (self.is_streaming or not self.outputs):
            raise LoadError("resize: letterbox adds an output, so it needs declared_outputs and a handler that returns")
        self._declared_outputs, self.outputs = self.outputs, preparer.with_letterboxes(self.outputs)
        self._scheduler = TaskScheduler([self._execute] * len(instances), settings.max_queue_size, policy)
        self._counters = Counters()

    def _batch_policy(self, settings: ModelSettings) -> BatchPolicy | None:
        if not settings.dynamic_batching:
            return None
        if self.is_streaming:
            raise LoadError("dynamic_batching cannot be used with a handler that yields")
        if not self.inputs:
            raise LoadError("dynamic_batching needs to know the inputs; give the handler declared_inputs")
        return BatchPolicy(settings.dynamic_batching, self.inputs, self.outputs, "declare it with -1 there")

    @classmethod
    async def start(cls, label: str, code: Code, settings: ModelSettings, max_request_bytes: int) -> "PythonServable":
        instances = [HandlerInstance(label, code, settings.timeout_seconds) for _ in range(settings.instances)]
        try:
            started = await asyncio.gather(*(instance.start() for instance in instances), return_exceptions=True)
            for outcome in started:
                if isinstance(outcome, BaseException):
                    raise outcome
            assert isinstance(started[0], dict)
            return cls(instances, started[0], settings, max_request_bytes)
        except BaseException:
            await asyncio.gather(*(instance.close() for instance in instances))
            raise

    async def infer(self, request: InferRequest) -> list[Tensor]:
        result = await self._start(in_name_order(request.inputs), request)
        if isinstance(result, Generation):
            result.close()
            raise InvalidRequest(
                f"{request.model_name!r} streams its answer - call ModelStreamInfer, or POST .../infer_stream"
            )
        return result

    async def stream(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        timestamp = request.timestamp()
        inputs = in_name_order(request.inputs)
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
        if not isinstance(result, Generation):
            yield result, False
            return
        try:
            while (outputs := await self._next_of(result)) is not None:
                yield self._checked(outputs), True
        finally:
            result.close()

    async def _next_of(self, generation: Generation) -> list[Tensor] | None:
        """The scheduler has counted the call that made the generator, in which none of its code ran."""
        started = time.monotonic()
        try:
            return await generation.next()
        finally:
            self._counters.computed.seconds += time.monotonic() - started

    async def _start(self, inputs: list[Tensor], request: InferRequest) -> list[Tensor] | Generation:
        letterboxes: list[Tensor] = []
        if self._preparer:
            inputs, letterboxes = await self._preparer.accept(inputs, request.memory)
            inputs = [tensor.renamed(port.name) for tensor, port in zip(inputs, self.inputs, strict=True)]
        parameters = request.parameters
        # A handler sees one set of parameters for a whole batch.
        group = frozenset(map(repr, parameters.items())) if self._takes_parameters and self.batching else None
        result: list[Tensor] | Generation = await self._scheduler.run(inputs, parameters, group)
        return result if isinstance(result, Generation) else result + letterboxes

    async def _execute(self, inputs: Sequence[Tensor], parameters: Parameters) -> list[Tensor] | Generation:
        """There are as many slots as instances, so one is free of other requests, though maybe not of generators."""
        instances = self._instances
        if sum([each.generations for each in instances]) >= self._max_queue_size:
            raise QueueFull(f"Exceeds maximum queue size - {self._max_queue_size} answers are being streamed")
        instance = min(instances, key=lambda each: (each.is_executing, not each.is_ready, each.generations))
        result = await instance.execute(inputs, parameters if self._takes_parameters else {})
        return result if isinstance(result, Generation) else self._checked(result)

    def _checked(self, outputs: list[Tensor]) -> list[Tensor]:
        for tensor in outputs if self.outputs else ():
            port = self._declared_outputs.find(tensor.name)
            if port is None or port.datatype != tensor.datatype or not port.shape.accepts(tensor.shape):
                declared = f"{port.datatype} {port.shape}" if port else f"only {self._declared_outputs}"
                log.error("%s failed: it gave %s, but declares %s", self._instances[0].label, tensor, declared)
                raise InferenceFailed(f"Python code failed - it gave {tensor}, but declares {declared}")
        return outputs

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        self._scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": "python",
            "backend_version": platform.python_version(),
            "backend_reason": "it is Python code",
            "execution_devices": ["CPU"],
            "properties": {"instances": self.slots, "restarts": sum(each.restarts for each in self._instances)},
        }

    async def close(self) -> None:
        await asyncio.gather(*(instance.close() for instance in self._instances))


def _ports(declared: list[tuple[str, str, list[int]]] | None, warnings: list[str]) -> Ports:
    ports = []
    for index, (name, datatype, sizes) in enumerate(declared or ()):
        if datatype not in BY_DATATYPE:
            hint = suggestion(datatype.replace("float", "fp"), BY_DATATYPE)
            warnings.append(f"{name!r} is declared with the custom datatype {datatype!r}{hint}")
        ports.append(
            Port(index, name, BY_DATATYPE.get(datatype) or ElementType(datatype, 0, datatype), PartialShape.of(sizes))
        )
    return Ports(ports)
