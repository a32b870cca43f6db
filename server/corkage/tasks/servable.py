"""The servables that answer on the OpenAI-style routes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from corkage.config.tasks import Task
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.servables.interface import Servable
from corkage.tasks.control_tokens import Stretch, Text
from corkage.tasks.tokenization import Tokenizer
from corkage.telemetry.counters import ServableKind
from corkage_client.wire.datatypes import Array


class TaskServable(Servable):
    """A model that is asked for one task, and not for tensors."""

    kind = ServableKind.TASK
    task_name: Task

    def describe_task(self) -> dict[str, Any]:
        """The task's name, and each of its settings that is in effect."""
        return {"name": str(self.task_name)}


class TextServable(TaskServable):
    """A task whose model has a tokenizer."""

    tokenizer: Tokenizer

    @property
    def takes_raw_text(self) -> bool:
        """Whether clients write the model's control tokens themselves, as in the prompt of a completion."""
        return self.task_name.is_generative

    def _as_read(self, texts: Sequence[str], prompt: str = "") -> Sequence[Text]:
        """`prompt` is the model's own, and comes before each text."""
        is_raw, start = self.takes_raw_text, Stretch(prompt, is_trusted=True)
        return [[start, Stretch(text, is_raw)] for text in texts] if prompt or is_raw else texts

    async def tokenize(
        self, texts: Sequence[str], memory: ByteReservation, *, add_special_tokens: bool, max_length: int | None
    ) -> list[Array]:
        """A text that is cut to `max_length` keeps its special tokens, if they fit."""
        template = self.tokenizer.single

        def tokenize_all() -> Interruptible[list[Array]]:
            tokens = yield from self.tokenizer.encode(self._as_read(texts), "text", memory, max_length)
            room = max_length and max(0, max_length - template.special_tokens)
            for index, ids in enumerate(tokens):
                framed = template.row(self.tokenizer.cut(ids, room)).ids if add_special_tokens else ids
                tokens[index] = np.array(self.tokenizer.cut(framed, max_length))
                yield
            return tokens

        return await self.tokenizer.run(tokenize_all(), list(map(len, texts)))
