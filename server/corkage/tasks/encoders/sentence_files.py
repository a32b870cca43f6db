"""What is understood of the files that sentence-transformers keeps beside a model. Anything else fails the load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import ConfigDict, Field

from corkage.config.tasks import Task
from corkage.errors import UnreadableModel, short_repr
from corkage.tasks import model_folder as files
from corkage.tasks.model_folder import JsonObject, Module, read_json

# Each way of pooling has two names: a value of `pooling_mode`, and an older key. The older keys join in this order.
_POOLINGS = {
    "CLS": ("cls", "pooling_mode_cls_token"),
    "MAX": ("max", "pooling_mode_max_tokens"),
    "MEAN": ("mean", "pooling_mode_mean_tokens"),
    "MEAN_SQRT_LEN": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "WEIGHTED_MEAN": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "LAST": ("lasttoken", "pooling_mode_lasttoken"),
}
# A score is a probability, so it is the same whether the model's own last step is a sigmoid or nothing.
_ACTIVATIONS = ("Sigmoid", "Identity")


class _Listed(JsonObject):
    """The fields are the keys that are applied or checked. Any other key has to be harmless or empty."""

    model_config = ConfigDict(extra="allow")

    harmless: ClassVar[tuple[str, ...]] = ()


class ModelKeys(_Listed):
    harmless = ("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")

    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    # Only this many values of each vector are kept.
    truncate_dim: int | None = Field(default=None, ge=1)
    activation_fn: str | None = None


class TransformerKeys(_Listed):
    harmless = ("unpad_inputs",)

    max_seq_length: int | None = Field(default=None, ge=1)
    do_lower_case: bool = False
    transformer_task: str | None = None
    modality_config: dict[str, dict[str, Any]] | None = None
    module_output_name: str | None = None


class _PoolingKeys(_Listed):
    harmless = ("embedding_dimension", "word_embedding_dimension", *(key for _, key in _POOLINGS.values()))

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _NormalizeKeys(_Listed):
    module_input_name: Literal["sentence_embedding"] | None = None
    module_output_name: Literal["sentence_embedding"] | None = None


class _OlderActivation(JsonObject):
    """Older cross-encoders name it in the config.json of transformers."""

    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class SentenceFiles(NamedTuple):
    model: ModelKeys
    transformer: TransformerKeys
    # The vectors of several poolings are joined end to end. It is empty if nobody has said how to pool.
    poolings: tuple[str, ...] = ()
    pools_prompt: bool = True
    normalizes: bool = True
    # Corkage cannot apply these modules, so the model's graph has to hold them.
    other_modules: Sequence[str] = ()


Keys = TypeVar("Keys", bound=_Listed)


def read_sentence_files(folder: Path, task: Task, pooling: str | None) -> SentenceFiles:
    """`pooling` takes the place of what the files say. Raises UnreadableModel."""
    # The pipelines of transformers know nothing of these files.
    if task.gives_labels:
        return SentenceFiles(ModelKeys(), TransformerKeys())
    model = _read(folder, files.SENTENCE_MODEL, ModelKeys) or ModelKeys()
    if model.model_type and model.model_type != task.kind.encoder.model_type:
        raise UnreadableModel(
            f"{files.SENTENCE_MODEL}: the model_type {short_repr(model.model_type)} cannot serve the task {task}"
        )
    if model.default_prompt_name is not None and model.default_prompt_name not in (model.prompts or {}):
        name = short_repr(model.default_prompt_name)
        raise UnreadableModel(f"{files.SENTENCE_MODEL}: the default prompt {name} is not among its prompts")
    modules = _read_modules(folder, task)
    transformer = _read_transformer(folder, task)
    if task is not Task.EMBEDDINGS:
        _check_activation(folder, model)
        return SentenceFiles(model, transformer)
    path = next((module.path for module in modules if module.kind == "Pooling"), files.USUAL_POOLING_FOLDER)
    keys = _read_module(folder, path, _PoolingKeys)
    poolings = (pooling,) if pooling else _poolings(keys, path) if keys else ()
    pools_prompt = keys.include_prompt if keys else True
    # Without a list of modules, vectors have the length 1 that OpenAI's clients count on. That changes no cosine.
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    normalizes = not kinds or kinds[-1] == "Normalize"
    return SentenceFiles(model, transformer, poolings, pools_prompt, normalizes, files.other_modules(folder))


def _read(folder: Path, name: str, schema: type[Keys]) -> Keys | None:
    keys = read_json(folder / name, schema)
    for key, value in (keys.model_extra or {}).items() if keys else ():
        if key not in schema.harmless and not _is_empty(value):
            raise _not_applied(name, key, value)
    return keys


def _is_empty(value: object) -> bool:
    if isinstance(value, dict):
        # sentence-transformers drops this key from the arguments that a file has for transformers.
        return all(_is_empty(each) for key, each in value.items() if key != "trust_remote_code")
    return value is None or value == []


def _not_applied(file: str, key: str, value: object, meaning: str = "may change the answer") -> UnreadableModel:
    return UnreadableModel(
        f"{file}: {short_repr(key)} is {short_repr(value)}, which {meaning}, and Corkage cannot apply it"
    )


def _read_module(folder: Path, path: str, schema: type[Keys]) -> Keys | None:
    return _read(folder, f"{path}/{files.CONFIG}", schema) if files.is_module_folder(path) else None


def _read_modules(folder: Path, task: Task) -> list[Module]:
    if not (modules := read_json(folder / files.MODULES, list[Module])):
        return []
    # Any other first module tokenises text in a way of its own, which no export holds.
    if modules[0].kind != "Transformer" or modules[0].path:
        first = f"{short_repr(modules[0].type)} at the path {short_repr(modules[0].path)}"
        raise UnreadableModel(f"{files.MODULES} begins with {first}, and not with the Transformer in this folder")
    if task is not Task.EMBEDDINGS and len(modules) > 1:
        kinds = short_repr([module.kind for module in modules[1:]])
        raise UnreadableModel(f"{files.MODULES} scores a pair with the modules {kinds}, which Corkage cannot apply")
    for module in modules:
        if module.kind == "Normalize":
            _read_module(folder, module.path, _NormalizeKeys)
    return modules


def _read_transformer(folder: Path, task: Task) -> TransformerKeys:
    name = next((name for name in files.TRANSFORMER_CONFIGS if (folder / name).is_file()), files.TRANSFORMER_CONFIGS[0])
    keys = _read(folder, name, TransformerKeys) or TransformerKeys()
    purpose, output, renamed = task.kind.encoder.wiring
    if keys.transformer_task not in (None, purpose):
        raise _not_applied(name, "transformer_task", keys.transformer_task)
    if keys.module_output_name not in (None, renamed):
        raise _not_applied(name, "module_output_name", keys.module_output_name)
    if (modalities := keys.modality_config) is not None:
        if "message" in modalities:
            raise _not_applied(
                name, "modality_config.message", modalities["message"], "puts texts into a chat template"
            )
        if modalities.get("text") != {"method": "forward", "method_output_name": output}:
            raise _not_applied(name, "modality_config.text", modalities.get("text"))
    return keys


def _check_activation(folder: Path, model: ModelKeys) -> None:
    older = read_json(folder / files.CONFIG, _OlderActivation) or _OlderActivation()
    places = (
        (files.SENTENCE_MODEL, "activation_fn", model.activation_fn),
        (files.CONFIG, "sentence_transformers.activation_fn", (older.sentence_transformers or {}).get("activation_fn")),
        (files.CONFIG, "sbert_ce_default_activation_function", older.sbert_ce_default_activation_function),
    )
    file, key, name = next((place for place in places if place[2]), places[0])
    if name and not (str(name).startswith("torch.") and str(name).rpartition(".")[2] in _ACTIVATIONS):
        raise _not_applied(file, key, name)


def _poolings(keys: _PoolingKeys, path: str) -> tuple[str, ...]:
    by_mode = {mode: name for name, (mode, _) in _POOLINGS.items()}
    modes = [keys.pooling_mode] if isinstance(keys.pooling_mode, str) else keys.pooling_mode
    if modes is None:
        modes = [mode for mode, key in _POOLINGS.values() if getattr(keys, key, False)]
    if not modes or not by_mode.keys() >= set(modes):
        raise UnreadableModel(f"{path}/{files.CONFIG} names no known pooling, but {short_repr(modes)}; set pooling")
    return tuple(by_mode[mode] for mode in modes)
