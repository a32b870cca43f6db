"""A query and documents in, a score from 0 to 1 for each document out."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from corkage.config.task_settings import RerankSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import InvalidField, TooLong
from corkage.runtime.byte_budget import UNCOUNTED, ByteReservation
from corkage.runtime.turns import Interruptible, at_once
from corkage.servables.interface import InferRequest
from corkage.tasks.encoders.encoder import Batches, ports
from corkage.tasks.encoders.recipe import Recipe
from corkage.tasks.encoders.servable import EXAMPLES, EncoderServable, parameter
from corkage.tasks.tokenization import Row
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array


class RerankOptions(NamedTuple):
    """What one request may choose. None leaves it to the model, or sets no limit."""

    truncate: bool | None = None
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int | None = None


class Scores(NamedTuple):
    # They are FP64, in which large logits still give different scores.
    scores: Array
    tokens: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.wrap("scores", "FP32", self.scores.astype(np.float32))


class Reranker(EncoderServable):
    """A cross-encoder. A document that does not fit beside the query is split, and scores as its best chunk does."""

    def __init__(self, model: CompiledModel, reason: str, settings: RerankSettings, recipe: Recipe) -> None:
        super().__init__(model, reason, settings, recipe)
        output = self._find_output(2, ["logits"])
        if not output or output.shape.sizes[1] > 2:
            raise self._lacks_output("one or two logits for each pair, as a cross-encoder gives")
        self._most_chunks = settings.max_allowed_chunks or 10_000
        self._room = recipe.max_length - self.tokenizer.pair.special_tokens
        _, examples = at_once(self._rows(EXAMPLES[0], EXAMPLES, RerankOptions(recipe.is_length_stated), UNCOUNTED))
        self._start_encoder(output, _log_odds, examples)
        self.inputs, self.outputs = ports("BYTES", query=[1], documents=[-1]), ports("FP32", scores=[-1])

    @property
    def takes_raw_text(self) -> bool:
        """A model that has no tokens to put around a pair relies on a template that its clients write."""
        return not self.tokenizer.pair.special_tokens

    async def score(
        self,
        query: str,
        documents: Sequence[str],
        options: RerankOptions,
        memory: ByteReservation,
        parameters: Parameters,
    ) -> Scores:
        def pack() -> Interruptible[tuple[list[int], Batches]]:
            owners, rows = yield from self._rows(query, documents, options, memory)
            return owners, (yield from self._encoder.pack(rows, memory))

        owners, batches = await self.tokenizer.run(pack(), [len(query), *map(len, documents)])
        logits = np.full(len(documents), -np.inf)
        np.maximum.at(logits, owners, (await self._encoder.run(batches, parameters))[:, 0])
        return Scores(np.exp(-np.logaddexp(0, -logits)), batches.tokens)

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options = RerankOptions(parameter(request, "truncate", bool))
        (query,), documents = await self._texts_of(request)
        answer = await self.score(query, documents, options, request.memory, request.parameters)
        return [answer.tensor]

    def _rows(
        self, query: str, documents: Sequence[str], options: RerankOptions, memory: ByteReservation
    ) -> Interruptible[tuple[list[int], list[Row]]]:
        """The position of each row's document, and the rows."""
        truncate = self._truncates(options.truncate)
        owners, rows, most = [], list[Row](), self._most_chunks
        (asked,) = yield from self.tokenizer.encode(self._as_read([query], self._prompt(None)), "query", memory)
        enough = max(self._room, len(asked)) if truncate else options.max_tokens_per_doc
        tokens = yield from self.tokenizer.encode(self._as_read(documents), "documents", memory, enough)
        for index, whole in enumerate(tokens):
            document = whole[: options.max_tokens_per_doc]
            for row in islice(self._chunks(asked, document, index, truncate=truncate), options.max_chunks_per_doc):
                if len(rows) == most:
                    detail = f"Expected: at most {most} documents and chunks of long ones (max_allowed_chunks)"
                    raise InvalidField(f"Too many chunks - {detail}; documents[{index}] is past that", "documents")
                memory.take(row.size)
                owners.append(index)
                rows.append(row)
                yield
        return owners, rows

    def _chunks(self, asked: Array, document: Array, index: int, *, truncate: bool) -> Iterator[Row]:
        template = self.tokenizer.pair
        if not len(asked) + len(document) + template.special_tokens:
            raise InvalidField.of("documents", f"the query and documents[{index}] have no tokens")
        if truncate or len(asked) + len(document) <= self._room:
            shares = _shares(len(asked), len(document), self._room)
            yield template.row(*map(self.tokenizer.cut, (asked, document), shares))
            return
        self._check_splittable(len(asked), len(document), index)
        size = self._room - len(asked)
        for start in range(0, len(document), size):
            yield template.row(asked, document[start : start + size])

    def _check_splittable(self, query: int, document: int, index: int) -> None:
        special_tokens, limit = self.tokenizer.pair.special_tokens, self.recipe.max_length
        if query > self._room // 2:
            field, advice = "query", f"Shorten the query from {query} tokens to {self._room // 2}"
        elif self.takes_raw_text:
            # A chunk would lack the template.
            field, advice = "documents", "Shorten the document"
        else:
            return
        actual = f"{query + document + special_tokens} in the query with documents[{index}]"
        detail = f"Expected: at most {limit} tokens; Actual: {actual}"
        raise TooLong(f"The text is too long - {detail}. {advice}, or set truncate", field)

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {"max_allowed_chunks": self._most_chunks}


def _log_odds(logits: Array, _mask: Array) -> Array:
    """Of two logits the second is for "relevant", and the sigmoid of their difference is its softmax."""
    return logits if logits.shape[1] == 1 else logits[:, 1:] - logits[:, :1]


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """As in transformers, the shorter text keeps up to half the room, and the longer one gets the rest."""
    kept = min(first, second, room // 2)
    return (room - kept, kept) if first > second else (kept, room - kept)
