"""The settings of each task. None means that nobody has given the setting."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from corkage.config.fields import Integer, Number, decoded, grammar, quoting
from corkage.config.kind_settings import DeviceSettings, NetworkSettings

Pooling = Literal["CLS", "MEAN", "LAST", "MAX"]


class Resolution(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def parse_resolution(text: object) -> Resolution:
    if not (sides := re.fullmatch(r"\s*([1-9][0-9]{0,4})[xX]([1-9][0-9]{0,4})\s*", str(text))):
        raise ValueError("expected a width and a height, such as 512x512")
    return Resolution(int(sides[1]), int(sides[2]))


def _resolutions(given: object) -> tuple[Resolution, ...]:
    words = given if isinstance(given, list) else str(given).replace(",", " ").split()
    return tuple(map(parse_resolution, words or [""]))


_LOWER, _UPPER = BeforeValidator(lambda x: str(x).lower()), BeforeValidator(lambda x: str(x).upper())
_Count = Annotated[Integer, Field(ge=1, lt=2**31)]
_Speed = Annotated[Number, Field(gt=0, le=100)]
_Size = Annotated[Resolution | None, grammar(quoting(parse_resolution), "string")]


class TaskSettings(DeviceSettings):
    applies_to = "a task such as {task}"

    num_streams: Integer | None = Field(default=None, ge=1, le=1024)
    """Batches that run at once. Default for a text encoder on a CPU: 2, or one for every four cores."""


class TextSettings(TaskSettings):
    max_length: Integer | None = Field(default=None, ge=8, lt=2**31)
    """The most tokens in a text, a query with a document, or a prompt with its answer. Default: as its files say."""


class EncoderSettings(TextSettings, NetworkSettings):
    truncate: bool | None = None
    """Cut a text that is too long for the model, instead of refusing it. Default: false."""


class EmbeddingSettings(EncoderSettings):
    pooling: Annotated[Pooling, _UPPER] | None = None
    """How tokens' vectors become a text's: CLS, MEAN, LAST or MAX. Default: as its files or its base model say."""
    normalize: bool | None = None
    """Scale each embedding to length 1. Default: what the model's files say, else true."""


class RerankSettings(EncoderSettings):
    max_allowed_chunks: _Count | None = None
    """The most documents in one rerank request, once long ones are split. Default: 10000."""


class TextClassificationSettings(EncoderSettings):
    """Each task has a class of its own, by which its settings are told from another's."""


class TokenClassificationSettings(EncoderSettings):
    pass


class PictureSettings(TaskSettings, NetworkSettings):
    """For the tasks that look at images."""


class ImageClassificationSettings(PictureSettings):
    pass


class DetectionSettings(PictureSettings):
    pass


class LanguageSettings(TextSettings):
    max_num_seqs: _Count | None = None
    """Answers that are generated at once. Default: 256."""
    max_num_batched_tokens: _Count | None = None
    """Tokens that one step computes. Default: 256."""
    dynamic_split_fuse: bool | None = None
    """Spread a long prompt over several steps, so that running answers go on. Default: true."""
    cache_size: Integer | None = Field(default=None, ge=0, le=2**16)
    """The KV cache in GB. Default: 0, which grows as needed, up to half of the container's or machine's memory."""
    kv_cache_precision: Annotated[Literal["u4", "u8", "f16", "bf16", "f32"], _LOWER] | None = None
    """The KV cache's type, such as u8, f16 or f32. Default: f32 for FP32 weights on a CPU, else the device's choice."""
    enable_prefix_caching: bool | None = None
    """Compute the start that prompts share only once. Default: true. On a GPU it needs cache_size."""
    cache_interval_multiplier: _Count | None = None
    """For models with linear attention: after how many blocks of a prompt their state is cached."""
    max_tokens_limit: Integer | None = Field(default=None, ge=1, lt=2**32)
    """The most tokens that a request may ask for. Default: no limit but the context."""
    best_of_limit: _Count | None = None
    """The most candidates or beams that a request may ask for. Default: 20."""
    penalties: Annotated[Literal["frequency", "repetition"], _LOWER] | None = None
    """The penalties that requests may use: frequency, with presence, or repetition. Default: as suits the model."""
    tool_parser: Annotated[Literal["hermes3", "llama3", "mistral", "gptoss", "none"], _LOWER] | None = None
    """hermes3, llama3, mistral, gptoss or none. Default: the one that reads the chat template's tool calls."""
    reasoning_parser: Annotated[Literal["qwen3", "gptoss", "none"], _LOWER] | None = None
    """qwen3 for <think> tags, gptoss, or none. Default: as the chat template suggests."""
    enable_tool_guided_generation: bool | None = None
    """Hold a tool call to its schema also when the model has chosen to make it. Default: false."""
    pipeline_type: Annotated[Literal["AUTO", "LM", "LM_CB", "VLM", "VLM_CB"], _UPPER] | None = None
    """Accepted for OVMS's sake. Every language model runs with continuous batching."""


class TranscriptionSettings(TaskSettings):
    enable_word_timestamps: bool | None = None
    """Let a transcription ask for the time of each word. Default: false."""


class SpeechSettings(TaskSettings):
    voices: Annotated[dict[str, str], BeforeValidator(decoded)] | None = None
    """Speaker embeddings by name, as in {"amy": "amy.bin"}, from the model's folder. Default: those in voices/."""
    speed_min: _Speed | None = None
    """The lowest speed of speech that a request may ask for. Default: 0.25."""
    speed_max: _Speed | None = None
    """The highest speed that it may ask for. Default: 4."""


class ImageSettings(TaskSettings):
    resolution: Annotated[tuple[Resolution, ...] | None, grammar(quoting(_resolutions), "string", "array")] = None
    """The only sizes of image that a request may ask for, as in "512x512 512x768". Default: any."""
    default_resolution: _Size = None
    """The size for a request that names none. Default: the first of those, else the model's own."""
    max_resolution: _Size = None
    """The largest width and height. Default: 4096x4096."""
    num_images_per_prompt: _Count | None = None
    """Images for a request that names no number. Default: 1."""
    max_num_images_per_prompt: _Count | None = None
    """The most images in one request. Default: 10."""
    default_num_inference_steps: _Count | None = None
    """Denoising steps for a request that names no number. Default: the model's own."""
    max_num_inference_steps: _Count | None = None
    """The most denoising steps that a request may ask for. Default: 100."""
    guidance_scale: Number | None = Field(default=None, ge=0, le=1000)
    """How closely an image follows its prompt, unless the request says. Default: the model's own."""
