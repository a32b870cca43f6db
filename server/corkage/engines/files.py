"""Which files make a model."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from corkage.errors import LoadError, UnreadableModel

# In the order that OVMS searches a folder, each with the file that holds its weights.
MODEL_SUFFIXES = {".xml": ".bin", ".onnx": None, ".pdmodel": ".pdiparams", ".pb": None, ".tflite": None}
MAPPING_FILE = "mapping_config.json"
LABELS_FILE = "labels.txt"
# A conversion leaves here a few requests with the answers of the framework that the model came from.
SOURCE_ANSWERS = "source_answers.npz"
SAVED_MODEL = "saved_model.pb"
# This is the main file of a language model that also takes images.
VISION_MODEL = "openvino_language_model.xml"
# A folder that was pulled from the hub has this file, with the SHA-256 of each file that the pull made.
PULLED_FILE = ".pulled.json"
_USUAL_STEMS = ("model", "openvino_model", "saved_model")


def is_model_file(name: str) -> bool:
    return name.lower().endswith(tuple(MODEL_SUFFIXES))


def is_foreign(base_path: str) -> bool:
    """Whether a model is in a bucket or on the hub, or was pulled from there."""
    place = Path(base_path).absolute()
    return "://" in base_path or any((folder / PULLED_FILE).exists() for folder in (place, *place.parents))


def is_gguf(name: str) -> bool:
    """Such a file holds a language model, which takes no tensors."""
    return name.lower().endswith(".gguf")


def pick_model_file(names: Collection[str]) -> str | None:
    """Picks the model among the file names of one folder. Raises LoadError if the choice is ambiguous."""
    without_weights = []
    for suffix, weights in MODEL_SUFFIXES.items():
        candidates = sorted(name for name in names if name.lower().endswith(suffix))
        if weights:
            without_weights += [name for name in candidates if _with_suffix(name, weights) not in names]
            candidates = [name for name in candidates if name not in without_weights]
        usual = [name for name in candidates if name[: -len(suffix)] in _USUAL_STEMS]
        if len(candidates) == 1 or len(usual) == 1:
            return (usual or candidates)[0]
        if candidates:
            raise LoadError(f"found several models ({', '.join(candidates)}); keep one, or point base_path at the file")
    # A model without its weights is still returned, so that loading it reports what is missing.
    return without_weights[0] if without_weights else None


def companion_names(model_name: str) -> list[str]:
    """The files that may belong to a model file that shares its folder with others."""
    weights = MODEL_SUFFIXES.get(PurePath(model_name).suffix.lower())
    own = [_with_suffix(model_name, weights)] if weights else [f"{model_name}_data", f"{model_name}.data"]
    return [*own, MAPPING_FILE, LABELS_FILE, SOURCE_ANSWERS]


def own_files(model_file: Path, external: Iterable[str]) -> list[str]:
    """The files and folders beside a model file that may belong to it. `external` lists those that the model names."""
    folders = ["variables", "assets"] if model_file.name == SAVED_MODEL else []
    return [*companion_names(model_file.name), *external, *folders]


def every_file(model_file: Path, external: Iterable[str]) -> list[Path]:
    """The model file, followed by every existing file that belongs to it."""
    own = [model_file.parent / name for name in own_files(model_file, external)]
    within = [file for folder in own if folder.is_dir() for file in folder.rglob("*")]
    return [model_file, *sorted({file for file in own + within if file.is_file()})]


def require_weights(model_file: Path, external: Iterable[str]) -> None:
    suffix = MODEL_SUFFIXES.get(model_file.suffix.lower())
    for name in [_with_suffix(model_file.name, suffix)] if suffix else external:
        if not (model_file.parent / name).is_file():
            raise UnreadableModel(f"{model_file.name} needs its weights beside it, in {name}")


def _with_suffix(name: str, suffix: str) -> str:
    return name.rpartition(".")[0] + suffix


@contextmanager
def private_copy(model_file: Path, companions: Iterable[str]) -> Iterator[Path]:
    """Yields a copy that an engine may map into memory. The copy is unlinked afterwards, so nobody can write to it.

    Mapping the original gives wrong answers when it is overwritten, and SIGBUS when it is truncated.
    """
    with tempfile.TemporaryDirectory(prefix="corkage-") as folder:
        for name in {model_file.name, *companions}:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise LoadError(f"{model_file.name} refers to {name!r}, which lies outside its folder")
            source, copy = model_file.parent / name, Path(folder, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, copy)
            elif source.exists():
                shutil.copyfile(source, copy)
        yield Path(folder, model_file.name)
