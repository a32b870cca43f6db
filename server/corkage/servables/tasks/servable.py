"""The servables that answer on the OpenAI-style routes."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

from corkage.config.tasks import Task
from corkage.errors import TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.servables.interface import Servable
from corkage.servables.tasks.tokenization import Tokenizer
from corkage.telemetry.counters import ServableKind
from corkage_client.wire.datatypes import Array

MOST_TEXTS = 2**14
# A character takes about this many bytes while it is tokenised, and each text is about this many characters of work.
_CHARACTER_BYTES, TEXT_CHARACTERS = 12, 512

Result = TypeVar("Result")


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

        def tokenize_all() -> list[Array]:
            tokens = self.tokenizer.encode(texts, "text")
            if add_special_tokens:
                room = max_length and max(0, max_length - template.special_tokens)
                tokens = (template.row(self.tokenizer.cut(each, room)).ids for each in tokens)
            return [np.array(self.tokenizer.cut(each, max_length)) for each in tokens]

        return await work_on_texts(texts, memory, tokenize_all)


async def work_on_texts(texts: Sequence[Sized], memory: ByteReservation, work: Callable[[], Result]) -> Result:
    """Runs `work`, which tokenises these texts, within the limits and off the event loop if it is much."""
    check_count(len(texts))
    characters = sum(map(len, texts))
    with memory.part() as scratch:
        scratch.take(characters * _CHARACTER_BYTES)
        return await offload_if_large(4 * characters + TEXT_CHARACTERS * len(texts), work)


def check_count(count: int) -> None:
    if count > MOST_TEXTS:
        raise TooLarge(f"Too many texts - Expected: at most {MOST_TEXTS} in one request; Actual: {count}")
