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
from corkage.tasks.labelling.labels import Labels, read_labels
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
    sentence: SentenceFiles
    max_length: int
    is_length_stated: bool
    labels: Labels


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
    tokenizer_json = read_text(folder / files.TOKENIZER)
    sentence = read_sentence_files(sentence_folder, task, settings.pooling)
    meant_for = sentence.transformer.max_seq_length or tokenizer_config.model_max_length
    limits = _length_limits(folder, settings.max_length, meant_for)
    if settings.truncate and not limits:
        raise LoadError(NO_LENGTH)
    max_length = min(limits, default=task.kind.encoder.default_length)
    labels = read_labels(folder) if task.gives_labels else Labels()
    return Recipe(task, tokenizer_json, tokenizer_config, batching, sentence, max_length, bool(limits), labels)


def _length_limits(folder: Path, given: int | None, meant_for: float | None) -> list[int]:
    positions = files.read_config(folder).positions
    if given and positions and positions < given:
        raise LoadError(f"max_length is {given}, but {files.CONFIG} gives the model only {positions} positions")
    return [int(each) for each in (given or meant_for, positions) if each and 0 < each < _NO_LIMIT]
