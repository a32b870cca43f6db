"""What the tasks that run a text through an encoder share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from corkage.config.task_settings import EncoderSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import InvalidField, LoadError, TooLong, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.runtime.turns import Interruptible
from corkage.servables.inputs import check_fit, in_port_order
from corkage.servables.interface import InferRequest
from corkage.tasks.encoders.encoder import Encoder, Reduce
from corkage.tasks.encoders.recipe import NO_LENGTH, Recipe
from corkage.tasks.model_folder import TOKENIZER, TOKENIZER_CONFIG
from corkage.tasks.servable import TextServable
from corkage.tasks.tokenization import TEXT_CHARACTERS, Row, Tokenizer, check_count, is_read_whole
from corkage.telemetry.counters import Counters
from corkage.tensors.decoding import invalid_input
from corkage.tensors.ports import Port
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor, bytes_of
from corkage_client.wire.datatypes import FLOATS

# A load runs these, alone and together. They begin alike, which shows a pooling that looks only at the start.
EXAMPLES = ("The wine is red.", "The old cellar below the town hall is closed on Sundays and in the winter.")

Result = TypeVar("Result")


class TextOptions(NamedTuple):
    """What one request may choose. None leaves it to the model."""

    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    # This is what the request calls its texts.
    field: str = "input"


class EncoderServable(TextServable):
    """A model with its tokenizer. It takes text, on the OpenAI-style routes and as BYTES tensors alike."""

    _encoder: Encoder

    def __init__(self, model: CompiledModel, reason: str, settings: EncoderSettings, recipe: Recipe) -> None:
        self._model, self._reason, self._settings, self.recipe = model, reason, settings, recipe
        self.task_name = recipe.task
        self.platform, self.rt_info, self.engine_streams = model.platform, model.rt_info, model.streams
        self.warnings = [*settings.plugin_config.warnings, *model.warnings]
        self._prompts = {name: text or "" for name, text in (recipe.sentence.model.prompts or {}).items()}
        self._default_prompt_name = recipe.sentence.model.default_prompt_name
        config, lower_case = recipe.tokenizer_config, recipe.sentence.transformer.do_lower_case
        self.tokenizer = Tokenizer(recipe.tokenizer_json, lower_case=lower_case, truncation_side=config.truncation_side)
        for key, does in self.tokenizer.habits.items():
            if getattr(config, key) is (not does):
                raise LoadError(f"{key} in {TOKENIZER_CONFIG} contradicts {TOKENIZER}; correct whichever is wrong")
        if "token_type_ids" not in (config.model_input_names or ["token_type_ids"]):
            self.tokenizer.single.drop_types()
            self.tokenizer.pair.drop_types()
        if recipe.max_length < self.tokenizer.pair.special_tokens + 4:
            raise LoadError(f"a limit of {recipe.max_length} tokens leaves no room for text; set max_length")

    def _truncates(self, asked: bool | None) -> bool:
        if asked and not self.recipe.is_length_stated:
            raise InvalidField.of("truncate", NO_LENGTH)
        return bool(self._settings.truncate) if asked is None else asked

    def _prompt(self, name: str | None) -> str:
        prompts, name = self._prompts, self._default_prompt_name if name is None else name
        if name is not None and name not in prompts:
            detail = f"Expected: {', '.join(prompts) or 'none, since the model has no prompts'}"
            raise InvalidField.of("prompt_name", f"{detail}; Actual: {short_repr(name)}")
        return "" if name is None else prompts[name]

    def _rows_of_texts(
        self, texts: Sequence[str], options: TextOptions, memory: ByteReservation
    ) -> Interruptible[list[Row]]:
        template, prompt = self.tokenizer.single, self._prompt(options.prompt_name)
        rows, room, unpooled = [], self.recipe.max_length - template.special_tokens, 0
        if prompt and not self.recipe.sentence.pools_prompt:
            (alone,) = yield from self.tokenizer.encode(self._as_read([""], prompt), "prompt", memory)
            unpooled = len(template.opening) + len(alone)
        given = self._as_read(texts, prompt)
        for index, ids in enumerate((yield from self.tokenizer.encode(given, options.field, memory, room))):
            if not 0 < (length := len(ids) + template.special_tokens) <= self.recipe.max_length:
                self._check_length(length, index, options, is_exact=is_read_whole(given[index]))
            row = template.row(self.tokenizer.cut(ids, room))
            memory.take(row.size)
            rows.append(row._replace(unpooled=min(unpooled, len(row.ids) - 1)) if unpooled else row)
            yield
        return rows

    def _check_length(self, length: int, index: int, options: TextOptions, *, is_exact: bool = True) -> None:
        where, limit = f"{options.field}[{index}]", self.recipe.max_length
        if not length:
            raise InvalidField.of(options.field, f"{where} has no tokens")
        if length > limit and not self._truncates(options.truncate):
            detail = f"Expected: at most {limit} tokens; Actual: {'' if is_exact else 'at least '}{length} in {where}"
            option = "truncation" if options.field == "text" else "truncate"
            raise TooLong(f"The text is too long - {detail}. Shorten it, or set {option}", options.field)

    def _find_output(self, rank: int, usual_names: Iterable[str]) -> Port | None:
        fitting = [port for port in self._model.outputs if port.shape.rank == rank and port.datatype in FLOATS]
        named = [port for name in usual_names for port in fitting if name in port.names]
        return named[0] if named else fitting[0] if len(fitting) == 1 else None

    def _lacks_output(self, wanted: str) -> LoadError:
        found = ", ".join(f"{port.name!r} {port.shape}" for port in self._model.outputs)
        return LoadError(f"the task {self.recipe.task} needs {wanted}, but the model gives {found}")

    def _start_encoder(self, output: Port, reduce: Reduce, examples: list[Row]) -> None:
        batching, max_length = self.recipe.batching, self.recipe.max_length
        self._encoder = encoder = Encoder(self._model, self._settings, batching, output, reduce, examples, max_length)
        self.slots, self.batching = encoder.slots, encoder.batching
        self.warnings += encoder.warnings

    async def _texts_of(self, request: InferRequest) -> list[list[str]]:
        """The strings of each input of a KServe request."""
        tensors = in_port_order(request.inputs, self.inputs)
        for tensor, port in zip(tensors, self.inputs, strict=True):
            check_fit(tensor, port)
            check_count(tensor.shape[0])
        size = sum(map(bytes_of, tensors))
        request.memory.take(size)
        work = size + 4 * TEXT_CHARACTERS * sum(tensor.shape[0] for tensor in tensors)
        return await offload_if_large(work, lambda: list(map(_decoded, tensors)))

    def count_into(self, counters: Counters) -> None:
        self._encoder.scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return self._model.describe() | {"backend_reason": self._reason, "task": self.describe_task()}

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {
            "max_length": self.recipe.max_length,
            "truncate": bool(self._settings.truncate),
            "prompts": self._prompts,
            "default_prompt_name": self._default_prompt_name,
        }


def parameter(request: InferRequest, key: str, kind: type[Result]) -> Result | None:
    value = request.parameters.get(key)
    if value is None or type(value) is kind:
        return value
    expected = {bool: "true or false", int: "a whole number"}.get(kind, "a string")
    raise InvalidField(f"Invalid parameter {key} - Expected: {expected}; Actual: {short_repr(value)}")


def _decoded(tensor: Tensor) -> list[str]:
    texts: list[str] = []
    try:
        for element in checked_elements(tensor):
            texts.append(str(element, "utf-8"))
    except UnicodeDecodeError:
        raise invalid_input(tensor.name, "Invalid input value", f"element {len(texts)} is not UTF-8") from None
    return texts
