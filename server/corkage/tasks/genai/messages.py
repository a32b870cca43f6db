"""What the server and a model's process tell each other. A connection carries one request, and then its replies.

A reply may also be a CorkageError. The server gives a request up by closing its side of the connection.
"""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.devices.targets import Target
from corkage.engines.interface import EngineOptions
from corkage_client.wire.datatypes import Array

# A grammar is the name of one of openvino-genai's structural tags and then its arguments, which may be grammars.
Grammar = tuple[Any, ...]
Finish = Literal["stop", "length"]
COUNTING_PENALTIES = ("frequency_penalty", "presence_penalty")


class Launch(NamedTuple):
    """What a model's process is started with."""

    task: Task
    # This is the model's folder, or its GGUF file.
    path: Path
    # The type of the weights in this file decides the precision. A GGUF model has no such file.
    weights: Path | None
    settings: ModelSettings
    target: Target
    options: EngineOptions
    # The process fills this in for its engine.
    precision: str = "FP32"


class Launched(NamedTuple):
    """What the process has found out by loading the model."""

    description: dict[str, Any]
    warnings: list[str]
    # Each engine has its own, such as the languages that Whisper knows.
    traits: dict[str, Any]


class TextOrder(NamedTuple):
    # A vision model takes text, with a tag for each image. Any other takes token ids, which the server has checked.
    prompt: Array | str
    images: Sequence[Array]
    max_tokens: int
    # These are attributes of openvino-genai's GenerationConfig.
    sampling: dict[str, Any]
    grammar: Grammar | None
    # A client's request may need many of these, and this is the number of those that come before it.
    rank: int = 0

    @property
    def is_text(self) -> bool:
        return isinstance(self.prompt, str)

    @property
    def sequences(self) -> int:
        return int(self.sampling.get("num_beams", 1))

    @property
    def is_limited_by_library(self) -> bool:
        """The library has to know the limit to finish beams, or to score a prompt without answering it."""
        return self.sequences > 1 or self.scores_prompt

    @property
    def reserved_tokens(self) -> int:
        """The room that the library reserves in the cache for such a request, whether or not it is ever used."""
        length = len(self.prompt)
        return self.sequences * (length + min(length, self.max_tokens)) if self.is_limited_by_library else 0

    @property
    def scores_prompt(self) -> bool:
        return "echo" in self.sampling


def seed_of(seed: int, number: int) -> int:
    """One of the many seeds that come from one, which has nothing in common with those from any other."""
    return int.from_bytes(blake2b(f"{seed:x} {number}".encode(), digest_size=4).digest())


class CacheUse(NamedTuple):
    used_bytes: int = 0
    total_bytes: int = 0


class Tokens(NamedTuple):
    """What one step has added to a sequence. Only beam search has several sequences."""

    sequence: int
    ids: list[int]
    log_probabilities: list[float]
    cache: CacheUse
    finish: Finish | None = None
    # A vision model tells this with its last tokens, since only it knows how many its images took.
    prompt_tokens: int | None = None


class Started(NamedTuple):
    """An engine that runs one request at a time says this when the request's turn has come."""


class SpeechOrder(NamedTuple):
    text: str
    voice: Array | None
    options: dict[str, Any]


class Speech(NamedTuple):
    samples: Array
    sample_rate: int


class ImageOrder(NamedTuple):
    """The reply is a list of PNG files, with one for each seed."""

    prompt: str
    seeds: list[int]
    # These are attributes of openvino-genai's ImageGenerationConfig.
    options: dict[str, Any]
    image: Array | None = None
    mask: Array | None = None
