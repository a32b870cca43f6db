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
    def is_generative(self) -> bool:
        """A generative task runs on openvino-genai, in a process of its own."""
        return self not in (Task.EMBEDDINGS, Task.RERANK)

    @property
    def route(self) -> str:
        """The route that a newcomer would try first."""
        return f"/v1/{_ROUTES.get(self, self)}"


_ROUTES = {
    Task.TEXT_GENERATION: "chat/completions",
    Task.SPEECH_TO_TEXT: "audio/transcriptions",
    Task.TEXT_TO_SPEECH: "audio/speech",
    Task.IMAGE_GENERATION: "images/generations",
}


def parse_task(name: object) -> Task:
    try:
        return Task(str(name).lower())
    except ValueError:
        hint = suggestion(str(name), map(str, Task))
        raise ValueError(f"expected one of {', '.join(Task)}, not {short_repr(name)}{hint}") from None
