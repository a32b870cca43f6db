"""The tasks of the OpenAI-style API, by OVMS's names."""

from enum import StrEnum
from typing import Literal

from corkage.errors import short_repr, suggestion

Pooling = Literal["CLS", "MEAN", "LAST", "MAX"]


class Task(StrEnum):
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"
    TEXT_GENERATION = "text_generation"
    SPEECH_TO_TEXT = "speech2text"
    TEXT_TO_SPEECH = "text2speech"
    IMAGE_GENERATION = "image_generation"

    @property
    def is_served(self) -> bool:
        return self in (Task.EMBEDDINGS, Task.RERANK)

    @property
    def refusal(self) -> str:
        return f"the task {self} is not supported, only embeddings and rerank; a Python handler can do its work"


def parse_task(name: object) -> Task:
    try:
        return Task(str(name).lower())
    except ValueError:
        hint = suggestion(str(name), Task)
        raise ValueError(f"expected embeddings or rerank, not {short_repr(name)}{hint}") from None
