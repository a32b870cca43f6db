"""`shape: auto` and `batch_size: auto`: a model that is compiled anew for each shape that requests bring."""

import asyncio
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from corkage.config.kind_settings import TensorSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.interface import ReshapableModel
from corkage.errors import InvalidRequest, LoadError, QueueFull
from corkage.runtime.threads import run_blocking
from corkage.servables.inputs import InputPreparer
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.model import ModelServable
from corkage.telemetry.counters import Counters
from corkage.tensors.image_placement import Resize
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor

# This many are kept beside the model's own shape, and each holds a copy of the weights.
MAX_COMPILED_SHAPES = 4

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class AutoShapeServable(Servable):
    """Gives each request to a variant of the model that was compiled for its shapes."""

    def __init__(self, model: ReshapableModel, reason: str, settings: TensorSettings, server: ServerSettings) -> None:
        # Images are decoded here, so the variants get only pixels.
        self._settings = settings.model_copy(update={"resize": Resize()})
        self._model, self._reason, self._server = model, reason, server
        self._own = own = ModelServable(model, reason, self._settings, server)
        self.platform, self.rt_info, self.warnings, self.slots = own.platform, own.rt_info, own.warnings, own.slots
        self.engine_streams, self.signature = own.engine_streams, own.signature
        # Metadata shows the model's own shape, as in OVMS, whose clients size their images by it.
        self.inputs = own.inputs
        self.accepted = Ports(replace(port, shape=model.auto_shapes.get(port.name, port.shape)) for port in own.inputs)
        self._preparer = InputPreparer(self.accepted, settings, server.max_request_bytes)
        self.outputs = self._preparer.with_letterboxes(own.outputs)
        self._variants: OrderedDict[Shapes, ModelServable] = OrderedDict()
        self._one_at_a_time = asyncio.Lock()
        self._awaiting_compilation, self._counters = 0, Counters()

    async def infer(self, request: InferRequest) -> list[Tensor]:
        inputs, letterboxes = await self._preparer.accept(request.inputs, request.memory)
        shapes = tuple(
            (port.name, tensor.shape)
            for port, tensor in zip(self.inputs, inputs, strict=True)
            if not port.shape.accepts(tensor.shape)
        )
        variant = await self._variant(shapes) if shapes else self._own
        return await variant.infer(replace(request, inputs=inputs)) + letterboxes

    async def _variant(self, shapes: Shapes) -> ModelServable:
        if shapes in self._variants:
            self._variants.move_to_end(shapes)
            return self._variants[shapes]
        if self._awaiting_compilation >= self._settings.max_queue_size:
            raise QueueFull(f"Exceeds maximum queue size - {self._awaiting_compilation} requests await a new shape")
        self._awaiting_compilation += 1
        try:
            await self._one_at_a_time.acquire()
            # It is shielded, so that a caller who leaves neither wastes the work nor lets a second compilation start.
            compilation = asyncio.create_task(self._compile_and_release(shapes))
            outcome = await asyncio.shield(compilation)
        finally:
            self._awaiting_compilation -= 1
        if isinstance(outcome, LoadError):
            wanted = ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes)
            raise InvalidRequest(f"Invalid input shape - the model cannot be reshaped to {wanted}: {outcome}")
        return outcome

    async def _compile_and_release(self, shapes: Shapes) -> ModelServable | LoadError:
        try:
            if shapes not in self._variants:
                self._variants[shapes] = await run_blocking(lambda: self._compile(shapes))
                if len(self._variants) > MAX_COMPILED_SHAPES:
                    self._variants.popitem(last=False)
            return self._variants[shapes]
        except LoadError as error:
            return error.detached()
        finally:
            self._one_at_a_time.release()

    def _compile(self, shapes: Shapes) -> ModelServable:
        model = self._model.with_shapes(dict(shapes))
        variant = ModelServable(model, self._reason, self._settings, self._server)
        variant.count_into(self._counters)
        return variant

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        self._own.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return self._own.describe() | {"compiled_shapes": [dict(shapes) for shapes in list(self._variants)]}
