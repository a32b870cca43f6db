"""What the tasks that look at images share."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from corkage.config.task_settings import PictureSettings
from corkage.engines.interface import CompiledModel, Slot
from corkage.errors import CorkageError, InferenceFailed, LoadError, QueueFull, TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.scheduling.threaded import ThreadScheduler
from corkage.servables.inputs import check_fit, in_port_order
from corkage.servables.interface import InferRequest
from corkage.tasks.labelling.exchange import (
    CLASS_WORK,
    IMAGE,
    SCORES,
    PipelineOptions,
    answer,
    input_port,
    options_in,
    output_ports,
)
from corkage.tasks.labelling.image_recipe import ImageRecipe
from corkage.tasks.servable import TaskServable
from corkage.telemetry.counters import Counters
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.image_files import ImageFile
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

MOST_IMAGES = 1024
_PIXELS, _MASK = "pixel_values", "pixel_mask"


class Seen(NamedTuple):
    """The model's outputs for one image, without their first axis, and the upright size of that image."""

    outputs: list[Array]
    width: int
    height: int


class PictureServable(TaskServable):
    """It decodes each image as the model's own processor does, and runs it by itself."""

    # These are the model's outputs that the task reads, each with its rank.
    model_outputs: ClassVar[dict[str, int]]
    reply_name: ClassVar[str]
    options_class: ClassVar[type[PipelineOptions]]

    def __init__(self, model: CompiledModel, reason: str, settings: PictureSettings, recipe: ImageRecipe) -> None:
        self._model, self._reason, self._settings, self.recipe = model, reason, settings, recipe
        self.task_name, self.platform, self.rt_info = recipe.task, model.platform, model.rt_info
        self.warnings = [*settings.plugin_config.warnings, *model.warnings]
        self.engine_streams, self.slots, self._decoding = model.streams, settings.nireq or model.streams, 0
        if odd := [port.name for port in model.inputs if port.shape.rank != (3 if _MASK in port.names else 4)]:
            raise LoadError(f"the task {recipe.task} cannot fill the input {odd[0]!r}, only {_PIXELS} and {_MASK}")
        wanted = [self._output(name, rank) for name, rank in self.model_outputs.items()]
        self._slots = [partial(_run, model.new_slot(), list(model.inputs), wanted) for _ in range(self.slots)]
        grey = recipe.pixels(Image.new("RGB", (64, 48), "grey"), DecodeBudget(2**30))
        try:
            example = [slot([Tensor(_PIXELS, grey)]) for slot in self._slots[: model.streams]][-1]
        except CorkageError as error:
            raise LoadError(f"the model fails on an example image: {error}") from None
        self.labels = self.names = recipe.labels.for_width(self.class_count(example[0].shape[-1]))
        self.inputs, self.outputs = input_port(IMAGE), output_ports(self.reply_name, len(self.names))
        self.output_labels = {SCORES: self.names}
        self._scheduler = ThreadScheduler(self._slots, settings.max_queue_size, None)

    def class_count(self, logits: int) -> int:
        return logits

    @abstractmethod
    def scores(self, outputs: list[Array]) -> Array:
        """One for each class, which changes only a little if the pixels do."""

    @abstractmethod
    def reply(self, seen: Seen, options: Any) -> object: ...

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options, files = options_in(request.parameters, self.options_class), self._files_in(request.inputs)
        all_seen: list[Seen] = []
        # Only so many images are in memory at once. The one beyond the slots is decoded while the others run.
        for start in range(0, len(files), step := min(self.slots + 1, self._settings.max_queue_size)):
            places = range(start, min(start + step, len(files)))
            looks = (self._look(files[place], place, request.memory, request.parameters) for place in places)
            for seen in await asyncio.gather(*looks, return_exceptions=True):
                if isinstance(seen, BaseException):
                    raise seen
                request.memory.take(sum(each.nbytes for each in seen.outputs))
                all_seen.append(seen)
        scores, replies = (
            (self.scores(each.outputs) for each in all_seen),
            (self.reply(each, options) for each in all_seen),
        )
        work = CLASS_WORK * len(all_seen) * len(self.names)
        return await offload_if_large(work, answer, self.outputs, scores, replies, request.memory)

    def decoded(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The pixels of each image. This and the next let a check try an answer's steadiness. Both block."""
        budget = partial(DecodeBudget, self.recipe.max_request_bytes)
        return [self._decode(file, place, budget())[0] for place, file in enumerate(self._files_in(inputs))]

    def scores_of_decoded(self, images: Sequence[Tensor]) -> list[Tensor]:
        rows = [self.scores([each.array[0] for each in self._slots[0]([image])]) for image in images]
        return [Tensor(SCORES, np.array(rows, np.float32))]

    def _files_in(self, inputs: Sequence[Tensor]) -> list[memoryview]:
        (images,) = in_port_order(inputs, self.inputs)
        check_fit(images, self.inputs[0])
        if images.shape[0] > MOST_IMAGES:
            raise TooLarge(
                f"Too many images - Expected: at most {MOST_IMAGES} in one request; Actual: {images.shape[0]}"
            )
        return checked_elements(images)

    async def _look(self, file: memoryview, place: int, memory: ByteReservation, parameters: Parameters) -> Seen:
        if self._decoding >= self._settings.max_queue_size:
            raise QueueFull(f"Exceeds maximum queue size - {self._decoding} images are waiting to be decoded")
        with memory.part() as scratch:
            self._decoding += 1
            try:
                budget = DecodeBudget(self.recipe.max_request_bytes, scratch.take)
                pixels, size = await asyncio.to_thread(self._decode, file, place, budget)
            finally:
                self._decoding -= 1
            scratch.add(pixels.nbytes - scratch.size)
            outputs = await self._scheduler.run([pixels], parameters)
        return Seen([each.array[0] for each in outputs], *size)

    def _decode(self, file: memoryview, place: int, budget: DecodeBudget) -> tuple[Tensor, tuple[int, int]]:
        what = f"element {place} of input {IMAGE!r}"
        image = ImageFile(file, what, budget, exif_rotation=self._settings.exif_rotation).as_rgb()
        return Tensor(_PIXELS, self.recipe.pixels(image, budget)), image.size

    def _output(self, name: str, rank: int) -> Port:
        outputs = self._model.outputs
        port = outputs.find(name) or (outputs[0] if len(outputs) == len(self.model_outputs) == 1 else None)
        if not port or port.shape.rank != rank:
            found = ", ".join(f"{each.name!r} {each.shape}" for each in outputs)
            raise LoadError(
                f"the task {self.task_name} needs {' and '.join(self.model_outputs)}, but the model gives {found}"
            )
        return port

    def count_into(self, counters: Counters) -> None:
        self._scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return self._model.describe() | {"backend_reason": self._reason, "task": self.describe_task()}


def _run(slot: Slot, inputs: list[Port], wanted: list[Port], queued: Sequence[Tensor]) -> list[Tensor]:
    pixels, fed = queued[0].array, []
    for port in inputs:
        # The model scales the mask to its features, so an export may well fix its size.
        sizes = [each.nearest(own) for each, own in zip(port.shape.dimensions or (), pixels[:, 0].shape, strict=False)]
        values = np.ones(sizes) if _MASK in port.names else pixels
        fed.append(Tensor.wrap(port.name, port.datatype, values.astype(NUMPY_TYPES[port.datatype], copy=False)))
        check_fit(fed[-1], port)
    outputs = slot(fed)
    arrays = {port.name: outputs[port.index].array.astype(np.float32, copy=False) for port in wanted}
    if spoilt := [name for name, values in arrays.items() if not np.isfinite(values).all()]:
        raise InferenceFailed(f"Inference failed - the model gave NaN or an infinity in {spoilt[0]!r}")
    return [Tensor.wrap(name, "FP32", values) for name, values in arrays.items()]
