"""What embeddings and rerank share as servables."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

from corkage.config.model_settings import ModelSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import InvalidField, LoadError, TooLarge, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.servables.inputs import check_fit, in_port_order
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.tasks.encoder import Encoder, Reduce
from corkage.servables.tasks.recipe import Recipe
from corkage.servables.tasks.tokenization import Row, Tokenizer
from corkage.telemetry.counters import Counters, ServableKind
from corkage.tensors.decoding import invalid_input
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor, bytes_of
from corkage_client.wire.datatypes import FLOATS, Array

MOST_TEXTS = 2**14
# A load runs these, alone and together. They begin alike, which shows a pooling that looks only at the start.
EXAMPLES = ("The wine is red.", "The old cellar below the town hall is closed on Sundays and in the winter.")
# A character takes about this many bytes while it is tokenised, and each text is about this many characters of work.
_CHARACTER_BYTES, _TEXT_CHARACTERS = 12, 512

Result = TypeVar("Result")


class TaskServable(Servable):
    """A model with its tokenizer. It takes text, on the OpenAI-style routes and as BYTES tensors alike."""

    kind = ServableKind.TASK
    _encoder: Encoder

    def __init__(self, model: CompiledModel, reason: str, settings: ModelSettings, recipe: Recipe) -> None:
        self._model, self._reason, self._settings, self.recipe = model, reason, settings, recipe
        self.platform, self.rt_info, self.engine_streams = model.platform, model.rt_info, model.streams
        self.warnings = [*settings.plugin_config.warnings, *model.warnings]
        self.tokenizer = Tokenizer(
            recipe.tokenizer_json, lower_case=recipe.lower_case, truncation_side=recipe.truncation_side
        )
        if recipe.max_length < self.tokenizer.pair.special_tokens + 4:
            raise LoadError(f"a limit of {recipe.max_length} tokens leaves no room for text; set max_length")

    def _find_output(self, rank: int, usual_names: Iterable[str]) -> Port | None:
        fitting = [port for port in self._model.outputs if port.shape.rank == rank and port.datatype in FLOATS]
        named = [port for name in usual_names for port in fitting if name in port.names]
        return named[0] if named else fitting[0] if len(fitting) == 1 else None

    def _lacks_output(self, wanted: str) -> LoadError:
        found = ", ".join(f"{port.name!r} {port.shape}" for port in self._model.outputs)
        return LoadError(f"the task {self.recipe.task} needs {wanted}, but the model gives {found}")

    def _start_encoder(self, output: Port, reduce: Reduce, examples: list[Row]) -> None:
        self._encoder = encoder = Encoder(self._model, self._settings, self.recipe.batching, output, reduce, examples)
        self.slots, self.batching = encoder.slots, encoder.batching
        self.warnings += encoder.warnings

    async def tokenize(
        self, texts: Sequence[str], memory: ByteReservation, *, add_special_tokens: bool, max_length: int | None
    ) -> list[Array]:
        """A text that is cut to `max_length` keeps its special tokens, if they fit."""
        template = self.tokenizer.single

        def tokenize_all() -> list[Array]:
            tokens = self.tokenizer.encode(texts, "text")
            if add_special_tokens:
                room = max_length and max(0, max_length - template.special_tokens)
                tokens = (template.row(self.tokenizer.cut(each, room)).ids for each in tokens)
            return [np.array(self.tokenizer.cut(each, max_length)) for each in tokens]

        return await work_on_texts(texts, memory, tokenize_all)

    async def _texts_of(self, request: InferRequest) -> list[list[str]]:
        """The strings of each input of a KServe request."""
        tensors = in_port_order(request.inputs, self.inputs)
        for tensor, port in zip(tensors, self.inputs, strict=True):
            check_fit(tensor, port)
            _check_count(tensor.shape[0])
        size = sum(map(bytes_of, tensors))
        request.memory.take(size)
        work = size + _TEXT_CHARACTERS * sum(tensor.shape[0] for tensor in tensors)
        return await offload_if_large(work, lambda: list(map(_decoded, tensors)))

    def count_into(self, counters: Counters) -> None:
        self._encoder.scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return self._model.describe() | {"backend_reason": self._reason, "task": self.describe_task()}

    def describe_task(self) -> dict[str, Any]:
        """The task's name, each of its settings that is in effect, and which of them were assumed."""
        recipe = self.recipe
        return {"name": str(recipe.task), "max_length": recipe.max_length, "truncate": recipe.truncate}


async def work_on_texts(texts: Sequence[Sized], memory: ByteReservation, work: Callable[[], Result]) -> Result:
    """Runs `work`, which tokenises these texts, within the limits and off the event loop if it is much."""
    _check_count(len(texts))
    characters = sum(map(len, texts))
    with memory.part() as scratch:
        scratch.take(characters * _CHARACTER_BYTES)
        return await offload_if_large(4 * characters + _TEXT_CHARACTERS * len(texts), work)


def ports(datatype: str, **shapes: list[int]) -> Ports:
    return Ports(
        Port(index, name, BY_DATATYPE[datatype], PartialShape.of(sizes))
        for index, (name, sizes) in enumerate(shapes.items())
    )


def parameter(request: InferRequest, key: str, kind: type[Result]) -> Result | None:
    value = request.parameters.get(key)
    if value is None or type(value) is kind:
        return value
    expected = {bool: "true or false", int: "a whole number"}.get(kind, "a string")
    raise InvalidField(f"Invalid parameter {key} - Expected: {expected}; Actual: {short_repr(value)}")


def _check_count(count: int) -> None:
    if count > MOST_TEXTS:
        raise TooLarge(f"Too many texts - Expected: at most {MOST_TEXTS} in one request; Actual: {count}")


def _decoded(tensor: Tensor) -> list[str]:
    texts: list[str] = []
    try:
        for element in checked_elements(tensor):
            texts.append(str(element, "utf-8"))
    except UnicodeDecodeError:
        raise invalid_input(tensor.name, "Invalid input value", f"element {len(texts)} is not UTF-8") from None
    return texts
