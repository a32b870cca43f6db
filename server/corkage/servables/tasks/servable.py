"""The servables that answer on the OpenAI-style routes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from corkage.config.tasks import Task
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.servables.interface import Servable
from corkage.servables.tasks.control_tokens import Stretch, Text
from corkage.servables.tasks.tokenization import Tokenizer
from corkage.telemetry.counters import ServableKind
from corkage_client.wire.datatypes import Array


class TaskServable(Servable):
    """A model that is asked for one task, and not for tensors."""

    kind = ServableKind.TASK
    task_name: Task

    def describe_task(self) -> dict[str, Any]:
        """The task's name, each of its settings that is in effect, and which of them were assumed."""
        return {"name": str(self.task_name)}


class TextServable(TaskServable):
    """A task whose model has a tokenizer."""

    tokenizer: Tokenizer

    async def tokenize(
        self, texts: Sequence[str], memory: ByteReservation, *, add_special_tokens: bool, max_length: int | None
    ) -> list[Array]:
        """A text that is cut to `max_length` keeps its special tokens, if they fit."""
        template = self.tokenizer.single

        def tokenize_all() -> Interruptible[list[Array]]:
            # A language model reads them as it reads the raw prompt of a completion.
            given: Sequence[Text] = [[Stretch(text, True)] for text in texts] if self.task_name.is_generative else texts
            tokens = yield from self.tokenizer.encode(given, "text", memory, max_length)
            room = max_length and max(0, max_length - template.special_tokens)
            for index, ids in enumerate(tokens):
                framed = template.row(self.tokenizer.cut(ids, room)).ids if add_special_tokens else ids
                tokens[index] = np.array(self.tokenizer.cut(framed, max_length))
                yield
            return tokens

        return await self.tokenizer.run(tokenize_all(), list(map(len, texts)))
