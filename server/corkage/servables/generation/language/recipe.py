"""What a language model's files say of its text: the tokenizer, the chat template, the context and how to sample."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from corkage.config.model_settings import ModelSettings
from corkage.config.text_files import read_text
from corkage.errors import LoadError, UnreadableModel
from corkage.servables.tasks import model_folder as files
from corkage.servables.tasks.model_folder import JsonObject, ModelConfig, read_json

_ASSUMED_CONTEXT = 2048
_TOKENIZER_MODELS = [f"openvino_{part}.{suffix}" for part in ("tokenizer", "detokenizer") for suffix in ("xml", "bin")]
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class _NamedTemplate(JsonObject):
    name: str
    template: str


class _TokenizerConfig(JsonObject):
    model_config = ConfigDict(extra="allow")

    chat_template: str | list[_NamedTemplate] | None = None


class _SamplingDefaults(JsonObject):
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(default=None, ge=0, lt=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


@dataclass
class LanguageRecipe:
    """Plain values, so that every worker builds the same servable whatever becomes of the files."""

    tokenizer_json: str = field(repr=False)
    # This is a private copy of the tokenizer that openvino-genai compiles grammars for.
    grammar_tokenizer: Path
    # These are by name. A model may have one for chats with tools, `tool_use`, beside `default`.
    templates: dict[str, str]
    special_tokens: dict[str, str]
    # Both are None if the files do not say.
    positions: int | None
    vocabulary_size: int | None
    sampling: dict[str, Any] = field(default_factory=dict)
    # These end an answer, besides those that openvino-genai finds.
    stop_ids: set[int] = field(default_factory=set)
    # These end an answer unless the request has its own.
    stop_strings: tuple[str, ...] = ()

    def context_for(self, settings: ModelSettings) -> int:
        """The most tokens in a prompt and its answer together."""
        if settings.max_length and self.positions and settings.max_length > self.positions:
            raise LoadError(f"max_length is {settings.max_length}, but the model has only {self.positions} positions")
        context = settings.max_length or self.positions or _ASSUMED_CONTEXT
        if settings.dynamic_split_fuse is False:
            # A longer prompt would fail every request in its step, and so would an answer that is computed anew.
            return min(context, settings.max_num_batched_tokens or context)
        return context


def read_language_recipe(folder: Path, private: Path) -> LanguageRecipe:
    """For a model in OpenVINO's IR. `private` is a folder that lasts as long as the model is served."""
    for name in (files.TOKENIZER, *_TOKENIZER_MODELS):
        if not (folder / name).is_file():
            raise UnreadableModel(f"a language model needs {name} in {folder}; optimum-cli export openvino writes it")
    for name in _TOKENIZER_MODELS:
        shutil.copyfile(folder / name, private / name)
    whole = read_json(folder / files.CONFIG, ModelConfig) or ModelConfig()
    config = whole.text_config or whole.llm_config or whole
    of_tokenizer = read_json(folder / files.TOKENIZER_CONFIG, _TokenizerConfig) or _TokenizerConfig()
    tokens = {name: getattr(of_tokenizer, name, None) for name in _SPECIAL_TOKENS}
    sampling = read_json(folder / files.GENERATION_CONFIG, _SamplingDefaults) or _SamplingDefaults()
    return LanguageRecipe(
        read_text(folder / files.TOKENIZER),
        private,
        _templates(folder, of_tokenizer),
        {name: each["content"] if isinstance(each, dict) else each for name, each in tokens.items() if each},
        config.max_position_embeddings or config.n_positions or config.seq_length,
        config.vocab_size,
        sampling.model_dump(exclude_none=True),
    )


def _templates(folder: Path, of_tokenizer: _TokenizerConfig) -> dict[str, str]:
    """transformers has kept the template in each of three places, and the newest wins."""
    if (folder / files.CHAT_TEMPLATE).is_file():
        return {"default": read_text(folder / files.CHAT_TEMPLATE)}
    given = (read_json(folder / files.CHAT_TEMPLATE_JSON, _TokenizerConfig) or of_tokenizer).chat_template
    return {"default": given} if isinstance(given, str) else {each.name: each.template for each in given or ()}
