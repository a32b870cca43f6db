"""A text in, the entities in it out."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from corkage.config.task_settings import TokenClassificationSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import LoadError
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.runtime.turns import Interruptible, at_once
from corkage.servables.interface import InferRequest
from corkage.tasks.encoders.encoder import Batches
from corkage.tasks.encoders.recipe import Recipe
from corkage.tasks.encoders.servable import EXAMPLES, EncoderServable, TextOptions
from corkage.tasks.labelling.exchange import SCORES, TEXT, PipelineOptions, answer, input_port, options_in, output_ports
from corkage.tasks.labelling.grouping import Strategy, labelled
from corkage.tasks.labelling.labels import scores_of
from corkage.tasks.labelling.token_spans import Span, TokenSpans
from corkage.tasks.tokenization import Row
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

# Finding a text's entities is about this many times the work of tokenising it.
_WORK = 32


def _listed(given: object) -> object:
    """A parameter of KServe cannot be a list."""
    return [each for each in given.split(",") if each] if isinstance(given, str) else given


class EntityOptions(PipelineOptions):
    aggregation_strategy: Strategy = "simple"
    ignore_labels: Annotated[frozenset[str], BeforeValidator(_listed)] = frozenset("O")
    truncation: bool | None = None


class TokenClassifier(EncoderServable):
    def __init__(
        self, model: CompiledModel, reason: str, settings: TokenClassificationSettings, recipe: Recipe
    ) -> None:
        super().__init__(model, reason, settings, recipe)
        if not (output := self._find_output(3, ["logits"])) or "last_hidden_state" in output.names:
            raise self._lacks_output("logits for each token")
        if self.tokenizer.cuts_start:
            raise LoadError("truncation_side is left, and this task can cut only the end of a text")
        self._spans = TokenSpans(recipe.tokenizer_json, self.tokenizer)
        examples = at_once(self._rows_of_texts(EXAMPLES, TextOptions(truncate=recipe.is_length_stated), UNCOUNTED))
        self._start_encoder(output, lambda logits, _: scores_of(logits, "softmax"), examples)
        self._names = recipe.labels.for_width(self._encoder.width)
        self.inputs, self.outputs = input_port(TEXT), output_ports("entities", len(self._names))
        self.labels, self.output_labels = self._names, {SCORES: self._names}

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options, memory = options_in(request.parameters, EntityOptions), request.memory
        (texts,) = await self._texts_of(request)
        lengths, template = list(map(len, texts)), self.tokenizer.single

        def pack() -> Interruptible[tuple[list[Row], Batches]]:
            rows = yield from self._rows_of_texts(texts, TextOptions(truncate=options.truncation, field=TEXT), memory)
            return rows, (yield from self._encoder.pack(rows, memory))

        def write() -> Interruptible[list[Tensor]]:
            highest, replies = [], []
            for text, row, scores in zip(texts, rows, of_tokens, strict=True):
                own = slice(len(template.opening), len(row.ids) - len(template.closing))
                highest.append(scores[own].max(0, initial=0))
                replies.append(self._entities(text, row.ids[own].tolist(), scores[own], options))
                memory.take(256 * len(replies[-1]))
                yield
            return answer(self.outputs, highest, replies, memory)

        rows, batches = await self.tokenizer.run(pack(), lengths)
        of_tokens = await self._encoder.run_for_tokens(batches, request.parameters)
        return await self.tokenizer.run(write(), [_WORK * each for each in lengths])

    def _entities(self, text: str, ids: list[int], scores: Array, options: EntityOptions) -> list[dict[str, Any]]:
        spans, strategy = self._spans.of(text, ids), options.aggregation_strategy
        begins_word = [self._begins_word(text, id, span) for id, span in zip(ids, spans, strict=True)]
        entities = []
        for label, score, start, end in labelled(scores, begins_word, self._names, strategy):
            if label in options.ignore_labels:
                continue
            place = {"start": spans[start][0], "end": spans[end - 1][1]}
            if strategy == "none":
                word = (
                    text[slice(*spans[start])]
                    if ids[start] == self._spans.unknown_id
                    else self._spans.spellings[ids[start]]
                )
                index = start + len(self.tokenizer.single.opening)
                entities.append({"entity": label, "score": score, "index": index, "word": word, **place})
            else:
                word = self._words(text, ids[start:end], spans[start:end])
                entities.append({"entity_group": label, "score": score, "word": word, **place})
        return entities

    def _begins_word(self, text: str, id: int, span: Span) -> bool:
        """These are the rules of transformers, which decide the scores of whole words."""
        start, end = span
        if id == self._spans.unknown_id:
            return True
        if self._spans.subword_prefix:
            return len(self._spans.spellings[id]) == end - start
        return not start or " " in text[start - 1 : start + 1]

    def _words(self, text: str, ids: list[int], spans: Sequence[Span]) -> str:
        """As the tokenizer spells them, except that an unknown token is what the text has there."""
        words, unknown = self.tokenizer.decode(ids), self._spans.unknown_id
        if unknown is None or unknown not in ids:
            return words
        first, *others = words.split(self.tokenizer.decode([unknown]).strip())
        lost = (text[start:end] for id, (start, end) in zip(ids, spans, strict=True) if id == unknown)
        return first + "".join(own + after for own, after in zip(lost, others, strict=False))
