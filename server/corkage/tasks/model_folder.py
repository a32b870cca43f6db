"""The JSON files that transformers and sentence-transformers keep beside a model, and the task that they imply."""

from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from corkage.config.json_files import JsonFile
from corkage.config.tasks import Task
from corkage.engines.files import VISION_MODEL
from corkage.errors import ConfigError, UnreadableModel

CONFIG, TOKENIZER, TOKENIZER_CONFIG = "config.json", "tokenizer.json", "tokenizer_config.json"
MODULES, SENTENCE_MODEL, USUAL_POOLING_FOLDER = "modules.json", "config_sentence_transformers.json", "1_Pooling"
# The first of these that exists holds the keys of sentence-transformers' Transformer module.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
GENERATION_CONFIG, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON = (
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
DIFFUSION_INDEX, DECODER_MODEL, VOICES = "model_index.json", "openvino_decoder_model.xml", "voices"
PREPROCESSOR = "preprocessor_config.json"
TEXT_FILES = (CONFIG, PREPROCESSOR, TOKENIZER, TOKENIZER_CONFIG, MODULES, SENTENCE_MODEL, *TRANSFORMER_CONFIGS)
UNKNOWN_TASK = f"the model's {CONFIG} does not tell its task; give --task, as one of {', '.join(Task)}"
# Each family of models has its own key for its positions, and the first that is given counts.
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_sequence_length")
# These count their positions from just past the id of the padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")

Content = TypeVar("Content")


class JsonObject(BaseModel):
    """The keys that Corkage reads from another program's file. That program has many more, so they are passed over."""

    model_config = ConfigDict(protected_namespaces=())


class ModelConfig(JsonObject):
    architectures: list[str] | None = None
    model_type: str = ""
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    seq_length: int | None = None
    max_seq_len: int | None = None
    max_sequence_length: int | None = None
    max_text_positions: int | None = None
    vocab_size: int | None = None
    pad_token_id: int | list[int] | None = None
    # A vision model keeps its language model's keys under one of the first two.
    text_config: "ModelConfig | None" = None
    llm_config: "ModelConfig | None" = None
    vision_config: dict[str, Any] | None = None
    id2label: dict[str, Any] | None = None
    problem_type: str | None = None
    # timm has this in place of architectures.
    pretrained_cfg: dict[str, Any] | None = None
    label_names: list[str] | None = None
    # This maps classes of transformers to code that comes with the model.
    auto_map: dict[str, Any] | None = None

    @property
    def positions(self) -> int | None:
        """How many tokens the model can take, if its config says so. Some say with -1 that there is no limit."""
        positions = next(filter(None, (getattr(self, key) for key in _POSITION_KEYS)), 0)
        if self.model_type in _OFFSET_POSITIONS:
            positions -= 1 + (self.pad_token_id if isinstance(self.pad_token_id, int) else 1)
        return positions if positions > 0 else None


class Module(JsonObject):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A module from the model's own code keeps its whole name, since it may do anything."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_json(path: Path, schema: type[Content]) -> Content | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return TypeAdapter(schema).validate_python((file := JsonFile(path)).parse())
    except ValidationError as failure:
        error = failure.errors()[0]
        raise UnreadableModel(f"{file.place(error['loc'])}: {error['msg']}") from None
    except ConfigError as error:
        raise UnreadableModel(str(error)) from None


def read_config(folder: Path) -> ModelConfig:
    return read_json(folder / CONFIG, ModelConfig) or ModelConfig()


def other_modules(folder: Path) -> list[str]:
    """The kinds of sentence-transformers' modules that the model has and Corkage cannot apply."""
    kinds = [module.kind for module in read_json(folder / MODULES, list[Module]) or ()]
    # Dropout acts only in training. The others are applied once each, in this order.
    applied = zip_longest([kind for kind in kinds if kind != "Dropout"], ("Transformer", "Pooling", "Normalize"))
    return [kind for kind, usual in applied if kind not in (None, usual)]


def is_module_folder(name: str) -> bool:
    """sentence-transformers names them as in `1_Pooling`."""
    number, _, kind = name.partition("_")
    return number.isdigit() and kind.isalpha() and kind[0].isupper()


def infer_task(folder: Path) -> Task | None:
    if (folder / DIFFUSION_INDEX).is_file():
        return Task.IMAGE_GENERATION
    if (folder / VISION_MODEL).is_file():
        return Task.TEXT_GENERATION
    if model_type := (read_json(folder / SENTENCE_MODEL, ModelConfig) or ModelConfig()).model_type:
        return next((task for task in Task if task.kind.encoder.model_type == model_type), None)
    # This comes next, since an embedding model that was made from a language model keeps that architecture's name.
    if any(module.kind == "Pooling" for module in read_json(folder / MODULES, list[Module]) or ()):
        return Task.EMBEDDINGS
    return task_of_architecture(read_config(folder))


def task_of_architecture(config: ModelConfig) -> Task | None:
    if config.pretrained_cfg and not config.architectures:
        return Task.IMAGE_CLASSIFICATION
    names = tuple(config.architectures or ())
    ends = {end: task for task in Task for end in task.kind.architectures if any(name.endswith(end) for name in names)}
    task = ends.get(max(ends, key=len, default=""))
    # A reranker has a classifier's architecture, and differs only in not having named its classes.
    is_nameless = all(label in ("LABEL_0", "LABEL_1") for label in (config.id2label or {}).values())
    return Task.RERANK if task is Task.TEXT_CLASSIFICATION and is_nameless else task
