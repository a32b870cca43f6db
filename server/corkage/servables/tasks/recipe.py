"""How a model turns text into its answer, from its settings, then its own files, and failing both by assumption."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from corkage.config.model_settings import DynamicBatching, ModelSettings
from corkage.config.tasks import Task
from corkage.config.text_files import read_text
from corkage.errors import LoadError, UnreadableModel, short_repr
from corkage.servables.tasks import model_folder as files
from corkage.servables.tasks.model_folder import JsonObject, ModelConfig, Module, read_json

# These are OVMS's limits for a model that states none.
_ASSUMED_LENGTHS = {Task.EMBEDDINGS: 1024, Task.RERANK: 512}
# transformers writes a huge number where it knows no limit.
_NO_LIMIT = 2**31
# These count their positions from just past the id of the padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
# Each way of pooling has two names in sentence-transformers: a value of `pooling_mode`, and an older key.
_POOLINGS = {
    "CLS": ("cls", "pooling_mode_cls_token"),
    "MEAN": ("mean", "pooling_mode_mean_tokens"),
    "LAST": ("lasttoken", "pooling_mode_lasttoken"),
    "MAX": ("max", "pooling_mode_max_tokens"),
    "MEAN_SQRT_LEN": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "WEIGHTED_MEAN": ("weightedmean", "pooling_mode_weightedmean_tokens"),
}


class _TokenizerConfig(JsonObject):
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] | None = None


class _SentenceConfig(JsonObject):
    max_seq_length: int | None = Field(default=None, ge=1)
    do_lower_case: bool = False


class _Prompts(JsonObject):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class _PoolingConfig(JsonObject):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


@dataclass
class Recipe:
    """Plain values, so that every worker builds the same servable whatever becomes of the files."""

    task: Task
    tokenizer_json: str = field(repr=False)
    batching: DynamicBatching | None
    truncate: bool
    max_length: int = 0
    lower_case: bool = False
    truncation_side: str | None = None
    max_allowed_chunks: int = 10_000
    # The vectors of several poolings are joined end to end.
    poolings: tuple[str, ...] = ()
    normalize: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    # Corkage cannot apply these modules of sentence-transformers, so the model's graph has to hold them.
    other_modules: list[str] = field(default_factory=list)
    # These are the settings that neither the user nor the sentence-transformers files gave.
    assumed: list[str] = field(default_factory=list)


def read_recipe(folder: Path, task: Task, settings: ModelSettings) -> Recipe:
    if not (folder / files.TOKENIZER).is_file():
        raise UnreadableModel(
            f"the task {task} needs the model's {files.TOKENIZER} in {folder}; transformers' save_pretrained writes it"
        )
    batching = settings.dynamic_batching
    if batching and batching.padding:
        raise LoadError("dynamic_batching: a task pads its texts itself, so leave padding out")
    recipe = Recipe(task, read_text(folder / files.TOKENIZER), batching, bool(settings.truncate))
    sentence_config = read_json(folder / files.SENTENCE_CONFIG, _SentenceConfig) or _SentenceConfig()
    recipe.lower_case = sentence_config.do_lower_case
    recipe.max_allowed_chunks = settings.max_allowed_chunks or recipe.max_allowed_chunks
    _read_length_limit(recipe, folder, settings.max_length, sentence_config.max_seq_length)
    if task is Task.EMBEDDINGS:
        _read_modules(recipe, folder, settings)
        _read_prompts(recipe, folder)
    return recipe


def _read_length_limit(recipe: Recipe, folder: Path, given: int | None, meant_for: int | None) -> None:
    config = read_json(folder / files.CONFIG, ModelConfig) or ModelConfig()
    positions = max(0, config.max_position_embeddings or config.n_positions or 0)
    if positions and config.model_type in _OFFSET_POSITIONS:
        positions -= 1 + (1 if config.pad_token_id is None else config.pad_token_id)
    if given and 0 < positions < given:
        raise LoadError(f"max_length is {given}, but {files.CONFIG} gives the model only {positions} positions")
    tokenizer_config = read_json(folder / files.TOKENIZER_CONFIG, _TokenizerConfig) or _TokenizerConfig()
    of_tokenizer, recipe.truncation_side = tokenizer_config.model_max_length, tokenizer_config.truncation_side
    stated = [int(each) for each in (given or meant_for or of_tokenizer, positions) if each and 0 < each < _NO_LIMIT]
    recipe.max_length = min(stated, default=_ASSUMED_LENGTHS[recipe.task])
    # Newer releases of sentence-transformers, and cross-encoders, keep their limit with the tokenizer.
    trusts_tokenizer = recipe.task is Task.RERANK or (folder / files.MODULES).is_file()
    if not (given or meant_for or (stated and trusts_tokenizer)):
        recipe.assumed.append("max_length")


def _read_modules(recipe: Recipe, folder: Path, settings: ModelSettings) -> None:
    modules = read_json(folder / files.MODULES, list[Module])
    kinds = [module.kind for module in modules or ()]
    recipe.other_modules = files.other_modules(folder)
    recipe.normalize = (modules is None or "Normalize" in kinds) if settings.normalize is None else settings.normalize
    if modules is None and settings.normalize is None:
        recipe.assumed.append("normalize")

    path = next((module.path for module in modules or () if module.kind == "Pooling"), "1_Pooling")
    config = read_json(folder / path / files.CONFIG, _PoolingConfig) if files.is_module_folder(path) else None
    recipe.pools_prompt = config.include_prompt if config else True
    recipe.poolings = (settings.pooling,) if settings.pooling else _poolings(config, path) if config else ("CLS",)
    if not settings.pooling and not config:
        recipe.assumed.append("pooling")


def _poolings(config: _PoolingConfig, path: str) -> tuple[str, ...]:
    by_mode = {mode: name for name, (mode, _) in _POOLINGS.items()}
    modes = [config.pooling_mode] if isinstance(config.pooling_mode, str) else config.pooling_mode
    if modes is None:
        # The older keys are joined in this order.
        order = ("CLS", "MAX", "MEAN", "MEAN_SQRT_LEN", "WEIGHTED_MEAN", "LAST")
        modes = [_POOLINGS[name][0] for name in order if getattr(config, _POOLINGS[name][1], False) is True]
    if not modes or not by_mode.keys() >= set(modes):
        raise UnreadableModel(f"{path}/{files.CONFIG} names no known pooling, but {short_repr(modes)}; set pooling")
    return tuple(by_mode[mode] for mode in modes)


def _read_prompts(recipe: Recipe, folder: Path) -> None:
    config = read_json(folder / files.PROMPTS, _Prompts) or _Prompts()
    recipe.prompts = {name: text or "" for name, text in (config.prompts or {}).items()}
    recipe.default_prompt_name = name = config.default_prompt_name
    if name is not None and name not in recipe.prompts:
        raise UnreadableModel(f"{files.PROMPTS}: the default prompt {short_repr(name)} is not among its prompts")
