"""How a model turns text into its answer, from its settings and then its own files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from corkage.config.kind_settings import DynamicBatching
from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.config.text_files import read_text
from corkage.errors import LoadError, UnreadableModel
from corkage.tasks import model_folder as files
from corkage.tasks.encoders.sentence_files import SentenceFiles, read_sentence_files
from corkage.tasks.model_folder import JsonObject, read_json

# transformers writes a huge number where it knows no limit.
_NO_LIMIT = 2**31
NO_LENGTH = "the model's files do not say how long a text may be, so truncate needs the setting max_length"


class TokenizerConfig(JsonObject):
    """transformers lets these keys change what tokenizer.json says."""

    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: list[str] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None


@dataclass
class Recipe:
    """Plain values, so that every worker builds the same servable whatever becomes of the files."""

    task: Task
    tokenizer_json: str = field(repr=False)
    tokenizer_config: TokenizerConfig
    batching: DynamicBatching | None
    truncate: bool
    max_length: int = 0
    is_length_stated: bool = True
    lower_case: bool = False
    max_allowed_chunks: int = 10_000
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    # It is empty if nobody has said how to pool.
    poolings: tuple[str, ...] = ()
    pools_prompt: bool = True
    normalize: bool = True
    # Only this many values of each vector are kept.
    kept_dimensions: int | None = None
    # Corkage cannot apply these modules of sentence-transformers, so the model's graph has to hold them.
    other_modules: list[str] = field(default_factory=list)


def read_recipe(folder: Path, task: Task, settings: ModelSettings, sentence_folder: Path) -> Recipe:
    """`sentence_folder` has the files of sentence-transformers, which may be those of the model's base model."""
    if not (folder / files.TOKENIZER).is_file():
        raise UnreadableModel(
            f"the task {task} needs the model's {files.TOKENIZER} in {folder}; transformers' save_pretrained writes it"
        )
    batching = settings.dynamic_batching
    if batching and batching.padding:
        raise LoadError("dynamic_batching: a task pads its texts itself, so leave padding out")
    tokenizer_config = read_json(folder / files.TOKENIZER_CONFIG, TokenizerConfig) or TokenizerConfig()
    recipe = Recipe(task, read_text(folder / files.TOKENIZER), tokenizer_config, batching, bool(settings.truncate))
    stated = read_sentence_files(sentence_folder, task, settings.pooling)
    recipe.lower_case = stated.transformer.do_lower_case
    recipe.max_allowed_chunks = settings.max_allowed_chunks or recipe.max_allowed_chunks
    recipe.prompts = {name: text or "" for name, text in (stated.model.prompts or {}).items()}
    recipe.default_prompt_name = stated.model.default_prompt_name
    _read_length_limit(recipe, folder, settings.max_length, stated.transformer.max_seq_length)
    if task is Task.EMBEDDINGS:
        recipe.other_modules = files.other_modules(sentence_folder)
        _add_pooling(recipe, stated, settings.normalize)
    return recipe


def _read_length_limit(recipe: Recipe, folder: Path, given: int | None, meant_for: int | None) -> None:
    positions = files.read_config(folder).positions
    if given and positions and positions < given:
        raise LoadError(f"max_length is {given}, but {files.CONFIG} gives the model only {positions} positions")
    limits = given or meant_for or recipe.tokenizer_config.model_max_length, positions
    stated = [int(each) for each in limits if each and 0 < each < _NO_LIMIT]
    recipe.max_length = min(stated, default=recipe.task.kind.encoder.default_length)
    recipe.is_length_stated = bool(stated)
    if recipe.truncate and not stated:
        raise LoadError(NO_LENGTH)


def _add_pooling(recipe: Recipe, stated: SentenceFiles, normalize: bool | None) -> None:
    recipe.poolings, recipe.pools_prompt = stated.poolings, stated.pools_prompt
    recipe.kept_dimensions = stated.model.truncate_dim
    # Without a list of modules, vectors have the length 1 that OpenAI's clients count on. That changes no cosine.
    kinds = [module.kind for module in stated.modules or () if module.kind != "Dropout"]
    recipe.normalize = kinds[-1:] in ([], ["Normalize"]) if normalize is None else normalize
