"""Text in, a vector for each text out."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from corkage.config.task_settings import EmbeddingSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import InvalidField, LoadError, short_repr
from corkage.runtime.byte_budget import UNCOUNTED, ByteReservation
from corkage.runtime.turns import Interruptible, at_once
from corkage.servables.interface import InferRequest
from corkage.tasks.encoders.encoder import Batches, Reduce, ports
from corkage.tasks.encoders.pooling import normalized, pool
from corkage.tasks.encoders.recipe import Recipe
from corkage.tasks.encoders.servable import EXAMPLES, EncoderServable, TextOptions, parameter
from corkage.tasks.tokenization import Row
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

Inputs = Sequence[str] | Sequence[Sequence[int]]

_POOLED_BY_MODEL = "sentence_embedding"
_NO_POOLING = (
    "its files do not say how to pool, and a guess would give wrong vectors. Set pooling to MEAN, CLS or LAST, as its "
    "model card says, or add the modules.json and 1_Pooling/config.json of the model that it was made from. "
    "--overwrite_models looks those up for a model that an earlier release pulled. "
    "OVMS takes CLS where no pooling is set"
)
# OpenAI's vocabulary has fewer tokens than this.
_OPENAI_VOCABULARY = 101_000
_ADVICE_ON_IDS = (
    "Send text, or ids from this model's own vocabulary. LangChain sends OpenAI's ids unless you set "
    "check_embedding_ctx_length=False"
)


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.wrap("embeddings", "FP32", self.vectors)


class Embedder(EncoderServable):
    """An encoder whose tokens' vectors are pooled into one for each text."""

    _settings: EmbeddingSettings

    def __init__(self, model: CompiledModel, reason: str, settings: EmbeddingSettings, recipe: Recipe) -> None:
        super().__init__(model, reason, settings, recipe)
        self._normalizes = recipe.sentence.normalizes if settings.normalize is None else settings.normalize
        output = self._choose_output()
        self._poolings = recipe.sentence.poolings if output.shape.rank == 3 else ()
        options = TextOptions(truncate=recipe.is_length_stated)
        self._start_encoder(output, self._reduce(), at_once(self._rows_of_texts(EXAMPLES, options, UNCOUNTED)))
        if self._poolings == ("CLS",) and np.allclose(self._encoder.examples[0], self._encoder.examples[1], atol=1e-5):
            raise LoadError("with CLS pooling the model gives different texts the same vector; set pooling to LAST")
        self.inputs = ports("BYTES", text=[-1])
        self.outputs = ports("FP32", embeddings=[-1, self._encoder.width])

    def _reduce(self) -> Reduce:
        poolings, normalize, kept = self._poolings, self._normalizes, self.recipe.sentence.model.truncate_dim
        if not kept:
            return partial(pool, poolings, normalize)
        # sentence-transformers shortens a vector after its last module, and normalises it again only on request.
        finish = normalized if self._settings.normalize else np.ascontiguousarray
        return lambda values, mask: finish(pool(poolings, normalize, values, mask)[:, :kept])

    def _choose_output(self) -> Port:
        of_tokens = self._find_output(3, ["last_hidden_state", "token_embeddings"])
        of_texts = self._model.outputs.find(_POOLED_BY_MODEL)
        if others := self.recipe.sentence.other_modules:
            if not of_texts or self._settings.pooling:
                raise LoadError(
                    f"modules.json lists the module {short_repr(others[0])}, which Corkage cannot apply. Export the "
                    f"model with the output {_POOLED_BY_MODEL}, which includes it, and leave pooling out"
                )
        elif not of_texts or self._settings.pooling or (of_tokens and self.recipe.sentence.poolings):
            # A language model's logits have this rank too, and are not vectors of tokens.
            if not of_tokens or "logits" in of_tokens.names:
                raise self._lacks_output(f"a vector for each token, such as last_hidden_state, or {_POOLED_BY_MODEL}")
            if not self.recipe.sentence.poolings:
                raise LoadError(_NO_POOLING)
            return of_tokens
        if not self.recipe.sentence.pools_prompt and any(self._prompts.values()):
            raise LoadError(f"its pooling has include_prompt false, but the output {_POOLED_BY_MODEL} pools the prompt")
        return of_texts

    async def embed(
        self, inputs: Inputs, options: TextOptions, memory: ByteReservation, parameters: Parameters
    ) -> Embeddings:
        """The inputs are all texts, or all lists of token ids that already have their special tokens."""
        width = self._encoder.width
        if options.dimensions is not None and not 0 < options.dimensions <= width:
            detail = f"Expected: 1 to {width}, which the model gives; Actual: {options.dimensions}"
            raise InvalidField.of("dimensions", detail)
        to_rows = self._rows_of_ids if inputs and not isinstance(inputs[0], str) else self._rows_of_texts

        def pack() -> Interruptible[Batches]:
            rows = yield from to_rows(cast(Any, inputs), options, memory)
            return (yield from self._encoder.pack(rows, memory))

        batches = await self.tokenizer.run(pack(), list(map(len, inputs)))
        vectors = await self._encoder.run(batches, parameters)
        if options.dimensions and options.dimensions < width:
            shortened = vectors[:, : options.dimensions]
            vectors = normalized(shortened) if self._normalizes else shortened.copy()
        return Embeddings(vectors, batches.tokens)

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options = TextOptions(
            parameter(request, "dimensions", int),
            parameter(request, "prompt_name", str),
            parameter(request, "truncate", bool),
            "text",
        )
        (texts,) = await self._texts_of(request)
        answer = await self.embed(texts, options, request.memory, request.parameters)
        return [answer.tensor]

    def _rows_of_ids(
        self, inputs: Sequence[Sequence[int]], options: TextOptions, memory: ByteReservation
    ) -> Interruptible[list[Row]]:
        if options.prompt_name is not None:
            raise InvalidField.of("prompt_name", "a prompt can be put before text, not token ids")
        template, rows = self.tokenizer.single, []
        for index, ids in enumerate(inputs):
            self._check_length(len(ids), index, options)
            self._check_own_ids(ids, index)
            memory.take(8 * len(ids))
            text = np.array(ids, np.int32)[len(template.opening) : len(ids) - len(template.closing)]
            rows.append(template.row(self.tokenizer.cut(text, self.recipe.max_length - template.special_tokens)))
            yield
        return rows

    def _check_own_ids(self, ids: Sequence[int], index: int) -> None:
        """Only the model's special tokens around them show that ids are from its vocabulary, and not from OpenAI's."""
        size, template = self.tokenizer.vocabulary_size, self.tokenizer.single
        opening, closing = template.opening.tolist(), template.closing.tolist()
        frame = [*ids[: len(opening)], *ids[len(ids) - len(closing) :]]
        if not 0 <= min(ids) <= max(ids) < size:
            stray = short_repr(next(each for each in ids if not 0 <= each < size))
            detail = f"Expected: ids from 0 to {size - 1}; Actual: {stray} in input[{index}]"
        # A single special token with a low id is also some common character in OpenAI's vocabulary.
        elif template.special_tokens < 2 and max(opening + closing, default=0) < _OPENAI_VOCABULARY:
            detail = "this model has too few special tokens that would show them to be its own, so it takes only text"
        elif len(ids) < template.special_tokens or frame != opening + closing:
            detail = (
                f"Expected: {opening} at the start and {closing} at the end of input[{index}], as /v1/tokenize gives"
            )
        else:
            return
        raise InvalidField(f"Invalid token ids - {detail}. {_ADVICE_ON_IDS}", "input")

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {
            "dimensions": self._encoder.width,
            "pooling": "+".join(self._poolings) or "the model's own",
            "normalize": self._normalizes,
        }
