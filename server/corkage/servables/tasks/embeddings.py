"""Text in, a vector for each text out."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from corkage.config.model_settings import ModelSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import InvalidField, LoadError, TooLong, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.interface import InferRequest
from corkage.servables.tasks.encoder_servable import EXAMPLES, EncoderServable, parameter, ports
from corkage.servables.tasks.pooling import normalized, pool
from corkage.servables.tasks.recipe import Recipe
from corkage.servables.tasks.servable import work_on_texts
from corkage.servables.tasks.tokenization import Row
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

log = logging.getLogger(__name__)

Inputs = Sequence[str] | Sequence[Sequence[int]]

_POOLED_BY_MODEL = "sentence_embedding"
# LangChain sends ids from OpenAI's own vocabulary, which has about this many, unless it is told not to.
_OPENAI_VOCABULARY = 100_000
_LANGCHAIN_ADVICE = "with LangChain, set check_embedding_ctx_length=False, so that it sends text"


class EmbeddingOptions(NamedTuple):
    """What one request may choose. None leaves it to the model."""

    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    # This is what the request calls its texts.
    field: str = "input"


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.wrap("embeddings", "FP32", self.vectors)


class Embedder(EncoderServable):
    """An encoder whose tokens' vectors are pooled into one for each text."""

    _has_doubted_ids = False

    def __init__(self, model: CompiledModel, reason: str, settings: ModelSettings, recipe: Recipe) -> None:
        super().__init__(model, reason, settings, recipe)
        output = self._choose_output()
        self._poolings = recipe.poolings if output.shape.rank == 3 else ()
        self._assumed = [key for key in recipe.assumed if key != "pooling" or self._poolings]
        examples = list(self._rows_of_texts(EXAMPLES, EmbeddingOptions(truncate=True)))
        self._start_encoder(output, partial(pool, self._poolings, recipe.normalize), examples)
        if self._poolings == ("CLS",) and np.allclose(self._encoder.examples[0], self._encoder.examples[1], atol=1e-5):
            raise LoadError("with CLS pooling the model gives different texts the same vector; set pooling to LAST")
        self.inputs = ports("BYTES", text=[-1])
        self.outputs = ports("FP32", embeddings=[-1, self._encoder.width])
        if "pooling" in self._assumed:
            self.warnings.append(
                "its files do not say how to pool, so CLS is assumed. Many models need MEAN: see its model card, "
                "and set pooling"
            )

    def _choose_output(self) -> Port:
        of_tokens = self._find_output(3, ["last_hidden_state", "token_embeddings"])
        of_texts = self._model.outputs.find(_POOLED_BY_MODEL)
        if others := self.recipe.other_modules:
            if not of_texts or self._settings.pooling:
                raise LoadError(
                    f"modules.json lists the module {short_repr(others[0])}, which Corkage cannot apply. Export the "
                    f"model with the output {_POOLED_BY_MODEL}, which includes it, and leave pooling out"
                )
            return of_texts
        if of_texts and ("pooling" in self.recipe.assumed or not (of_tokens or self._settings.pooling)):
            return of_texts
        # A language model's logits have this rank too, and are not vectors of tokens.
        if not of_tokens or "logits" in of_tokens.names:
            raise self._lacks_output(f"a vector for each token, such as last_hidden_state, or {_POOLED_BY_MODEL}")
        return of_tokens

    async def embed(
        self, inputs: Inputs, options: EmbeddingOptions, memory: ByteReservation, parameters: Parameters
    ) -> Embeddings:
        """The inputs are all texts, or all lists of token ids that already have their special tokens."""
        width = self._encoder.width
        if options.dimensions is not None and not 0 < options.dimensions <= width:
            detail = f"Expected: 1 to {width}, which the model gives; Actual: {options.dimensions}"
            raise InvalidField(f"Invalid dimensions - {detail}", "dimensions")
        to_rows = self._rows_of_ids if inputs and not isinstance(inputs[0], str) else self._rows_of_texts
        batches = await work_on_texts(
            inputs, memory, lambda: self._encoder.pack(list(to_rows(cast(Any, inputs), options)), memory)
        )
        vectors = await self._encoder.run(batches, parameters)
        if options.dimensions and options.dimensions < width:
            shortened = vectors[:, : options.dimensions]
            vectors = normalized(shortened) if self.recipe.normalize else shortened.copy()
        return Embeddings(vectors, batches.tokens)

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options = EmbeddingOptions(
            parameter(request, "dimensions", int),
            parameter(request, "prompt_name", str),
            parameter(request, "truncate", bool),
            "text",
        )
        (texts,) = await self._texts_of(request)
        answer = await self.embed(texts, options, request.memory, request.parameters)
        return [answer.tensor]

    def _rows_of_texts(self, texts: Sequence[str], options: EmbeddingOptions) -> Iterator[Row]:
        template, prompt, unpooled = self.tokenizer.single, self._prompt(options.prompt_name), 0
        if prompt and not self.recipe.pools_prompt:
            unpooled = len(template.opening) + len(next(self.tokenizer.encode([prompt], "prompt")))
        room = self.recipe.max_length - template.special_tokens
        for index, ids in enumerate(self.tokenizer.encode([prompt + text for text in texts], options.field)):
            self._check_length(len(ids) + template.special_tokens, index, options)
            row = template.row(self.tokenizer.cut(ids, room))
            yield row._replace(unpooled=min(unpooled, len(row.ids) - 1))

    def _rows_of_ids(self, inputs: Sequence[Sequence[int]], options: EmbeddingOptions) -> Iterator[Row]:
        if options.prompt_name is not None:
            raise InvalidField("Invalid prompt_name - a prompt can be put before text, not token ids", "prompt_name")
        size, template, limit = self.tokenizer.vocabulary_size, self.tokenizer.single, self.recipe.max_length
        opening, closing = template.opening.tolist(), template.closing.tolist()
        for index, ids in enumerate(inputs):
            if ids and not 0 <= min(ids) <= max(ids) < size:
                stray = short_repr(next(each for each in ids if not 0 <= each < size))
                detail = f"Expected: ids from 0 to {size - 1}; Actual: {stray} in input[{index}]"
                raise InvalidField(f"Invalid token id - {detail}; {_LANGCHAIN_ADVICE}", "input")
            is_framed = ids[: len(opening)] == opening and ids[max(0, len(ids) - len(closing)) :] == closing
            if not is_framed:
                self._doubt_ids(f"{opening} at the start and {closing} at the end of input[{index}]")
            self._check_length(len(ids), index, options)
            row = np.array(ids, np.int32)
            if len(row) > limit and is_framed:
                text = row[len(opening) : len(row) - len(closing)]
                yield template.row(self.tokenizer.cut(text, limit - template.special_tokens))
            else:
                yield Row(kept := self.tokenizer.cut(row, limit), np.zeros_like(kept))

    def _doubt_ids(self, expected: str) -> None:
        """OVMS takes ids without special tokens, but they may as well be from OpenAI's vocabulary."""
        # In a smaller vocabulary, the first document of any length shows the mistake by an id that is out of range.
        if self.tokenizer.vocabulary_size > _OPENAI_VOCABULARY:
            raise InvalidField(f"Invalid token ids - Expected: {expected}; {_LANGCHAIN_ADVICE}", "input")
        if not self._has_doubted_ids:
            self._has_doubted_ids = True
            text = "%r was sent token ids that may not be its own, since it expected %s; %s"
            log.warning(text, self._settings.name, expected, _LANGCHAIN_ADVICE)

    def _check_length(self, length: int, index: int, options: EmbeddingOptions) -> None:
        where, limit = f"{options.field}[{index}]", self.recipe.max_length
        if not length:
            raise InvalidField(f"Invalid {options.field} - {where} has no tokens", options.field)
        if length > limit and not (self.recipe.truncate if options.truncate is None else options.truncate):
            detail = f"Expected: at most {limit} tokens; Actual: {length} in {where}"
            raise TooLong(f"The text is too long - {detail}. Shorten it, or set truncate", options.field)

    def _prompt(self, name: str | None) -> str:
        prompts, name = self.recipe.prompts, self.recipe.default_prompt_name if name is None else name
        if name is not None and name not in prompts:
            detail = f"Expected: {', '.join(prompts) or 'none, since the model has no prompts'}"
            raise InvalidField(f"Invalid prompt_name - {detail}; Actual: {short_repr(name)}", "prompt_name")
        return "" if name is None else prompts[name]

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {
            "dimensions": self._encoder.width,
            "pooling": "+".join(self._poolings) or "the model's own",
            "normalize": self.recipe.normalize,
            "prompts": self.recipe.prompts,
            "default_prompt_name": self.recipe.default_prompt_name,
            "assumed": self._assumed,
        }
