"""What a language model's files say of its text: the tokenizer, the chat template, the context and how to sample."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from corkage.config.task_settings import LanguageSettings
from corkage.config.text_files import read_text
from corkage.errors import LoadError, UnreadableModel
from corkage.tasks import model_folder as files
from corkage.tasks.language.generation_defaults import read_generation_defaults
from corkage.tasks.model_folder import JsonObject, read_json

# transformers keeps each template but the default one in this folder, under its name.
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_TOKENIZER_MODELS = [f"openvino_{part}.{suffix}" for part in ("tokenizer", "detokenizer") for suffix in ("xml", "bin")]


class _NamedTemplate(JsonObject):
    name: str
    template: str


class _TokenizerConfig(JsonObject):
    model_config = ConfigDict(extra="allow")

    chat_template: str | list[_NamedTemplate] | None = None


@dataclass
class LanguageRecipe:
    """Plain values, so that every worker builds the same servable whatever becomes of the files."""

    tokenizer_json: str = field(repr=False)
    template: str | None
    special_tokens: dict[str, str]
    # Both are None if the files do not say.
    positions: int | None
    vocabulary_size: int | None
    sampling: dict[str, Any] = field(default_factory=dict)
    # These end an answer, besides those that openvino-genai finds.
    stop_ids: set[int] = field(default_factory=set)
    # These end an answer unless the request has its own.
    stop_strings: tuple[str, ...] = ()
    # A chat with tools takes this template in place of the default one.
    tool_template: str | None = None

    def context_for(self, settings: LanguageSettings) -> int:
        """The most tokens in a prompt and its answer together."""
        if settings.max_length and self.positions and settings.max_length > self.positions:
            raise LoadError(f"max_length is {settings.max_length}, but the model has only {self.positions} positions")
        # Past its last position a model writes nonsense without any error, so the length is never guessed.
        if not (context := settings.max_length or self.positions):
            raise LoadError("its files do not say how long its context is; set max_length to what its model card says")
        if settings.dynamic_split_fuse is False:
            # A longer prompt would fail every request in its step, and so would an answer that is computed anew.
            return min(context, settings.max_num_batched_tokens or context)
        return context


def read_language_recipe(folder: Path) -> LanguageRecipe:
    """For a model in OpenVINO's IR."""
    for name in (files.TOKENIZER, *_TOKENIZER_MODELS):
        if not (folder / name).is_file():
            raise UnreadableModel(f"a language model needs {name} in {folder}; optimum-cli export openvino writes it")
    whole = files.read_config(folder)
    config = whole.text_config or whole.llm_config or whole
    of_tokenizer = read_json(folder / files.TOKENIZER_CONFIG, _TokenizerConfig) or _TokenizerConfig()
    defaults, tokenizer_json = read_generation_defaults(folder), read_text(folder / files.TOKENIZER)
    templates = _templates(folder, of_tokenizer)
    # An answer's text leaves the special tokens out, so a stop string would never match one.
    special_ids = _special_ids(tokenizer_json) if defaults.stops else {}
    return LanguageRecipe(
        tokenizer_json,
        templates.get("default"),
        _special_tokens(of_tokenizer),
        config.positions,
        config.vocab_size,
        defaults.sampling,
        defaults.end_ids | {special_ids[stop] for stop in defaults.stops if stop in special_ids},
        tuple(stop for stop in defaults.stops if stop not in special_ids),
        templates.get("tool_use"),
    )


def _special_ids(tokenizer_json: str) -> dict[str, int]:
    try:
        added = json.loads(tokenizer_json).get("added_tokens") or ()
        return {token["content"]: token["id"] for token in added if token["special"]}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnreadableModel(f"{files.TOKENIZER} is not a tokenizer: {error!r}") from None


def _special_tokens(of_tokenizer: _TokenizerConfig) -> dict[str, str]:
    """A template may print any of them by its name, such as `bos_token`."""
    named = {name: each for name, each in (of_tokenizer.model_extra or {}).items() if name.endswith("_token")}
    texts = {name: each.get("content") if isinstance(each, dict) else each for name, each in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _templates(folder: Path, of_tokenizer: _TokenizerConfig) -> dict[str, str]:
    """transformers has kept the templates in each of three places, and the newest wins."""
    paths = {"default": folder / files.CHAT_TEMPLATE, "tool_use": folder / TOOL_TEMPLATE}
    if own_files := {name: read_text(path) for name, path in paths.items() if path.is_file()}:
        return own_files
    given = (read_json(folder / files.CHAT_TEMPLATE_JSON, _TokenizerConfig) or of_tokenizer).chat_template
    if isinstance(given, str):
        return {"default": given}
    return {each.name: each.template for each in given or ()}
