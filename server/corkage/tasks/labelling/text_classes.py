"""A text in, its classes out."""

from corkage.config.task_settings import TextClassificationSettings
from corkage.engines.interface import CompiledModel
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.runtime.threads import offload_if_large
from corkage.runtime.turns import Interruptible, at_once
from corkage.servables.interface import InferRequest
from corkage.tasks.encoders.encoder import Batches
from corkage.tasks.encoders.recipe import Recipe
from corkage.tasks.encoders.servable import EXAMPLES, EncoderServable, TextOptions
from corkage.tasks.labelling.exchange import (
    CLASS_WORK,
    SCORES,
    TEXT,
    ClassOptions,
    answer,
    input_port,
    options_in,
    output_ports,
)
from corkage.tasks.labelling.labels import best_classes, scores_of
from corkage.tensors.tensor import Tensor


class TextClassOptions(ClassOptions):
    truncation: bool | None = None


class TextClassifier(EncoderServable):
    def __init__(self, model: CompiledModel, reason: str, settings: TextClassificationSettings, recipe: Recipe) -> None:
        super().__init__(model, reason, settings, recipe)
        if not (output := self._find_output(2, ["logits"])) or "pooler_output" in output.names:
            raise self._lacks_output("logits for each text")
        examples = at_once(self._rows_of_texts(EXAMPLES, TextOptions(truncate=recipe.is_length_stated), UNCOUNTED))
        self._start_encoder(output, lambda logits, _: logits, examples)
        width = self._encoder.width
        self._names, self._function = recipe.labels.for_width(width), recipe.labels.function_for(width)
        self.inputs, self.outputs = input_port(TEXT), output_ports("classes", width)
        self.labels, self.output_labels = self._names, {SCORES: self._names}

    async def infer(self, request: InferRequest) -> list[Tensor]:
        options, memory = options_in(request.parameters, TextClassOptions), request.memory
        (texts,) = await self._texts_of(request)

        def pack() -> Interruptible[Batches]:
            rows = yield from self._rows_of_texts(texts, TextOptions(truncate=options.truncation, field=TEXT), memory)
            return (yield from self._encoder.pack(rows, memory))

        def write() -> list[Tensor]:
            shown = scores_of(logits, options.function_to_apply or self._function)
            replies = (best_classes(row, self._names, options.top_k) for row in shown)
            return answer(self.outputs, scores_of(logits, self._function), replies, memory)

        logits = await self._encoder.run(await self.tokenizer.run(pack(), list(map(len, texts))), request.parameters)
        return await offload_if_large(CLASS_WORK * logits.size, write)
