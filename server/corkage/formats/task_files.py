"""Which files make a task: a model, its tokenizer, the JSON beside them, and perhaps a graph.pbtxt."""

import posixpath
from collections.abc import Hashable
from functools import lru_cache, partial, reduce
from pathlib import Path

from corkage.engines.files import is_gguf, is_model_file, pick_model_file
from corkage.errors import LoadError, short_repr
from corkage.formats import passed_over
from corkage.formats.code_files import HANDLER_FILE, at_graph_path
from corkage.formats.format import Format, NamedFiles, Place, TaskSource, VersionFiles
from corkage.formats.generative_files import (
    find_generative_files,
    generative_fingerprints,
    gguf_files,
    main_generative_file,
)
from corkage.formats.model_files import inner_model, model_files
from corkage.storage.interface import Folder, Storage
from corkage.storage.local import LocalFolder
from corkage.tasks.graph_file import GRAPH_FILE, TaskGraph, read_task_graph
from corkage.tasks.model_folder import CONFIG, TEXT_FILES, TOKENIZER, VOICES, is_module_folder

# Repositories on the hub keep their exports in these folders, and the tokenizer above them.
_EXPORT_FOLDERS = ("openvino", "onnx")
TASK_MODEL = "an IR, ONNX or GGUF model"
_TOKENIZER_MODELS = ("openvino_tokenizer.", "openvino_detokenizer.")


def is_text_model(folder: Folder) -> bool:
    """Whether transformers has left its files here, beside a model that can be served or above one."""
    return TOKENIZER in folder.files() and CONFIG in folder.files() and has_export(folder)


def has_export(folder: Folder) -> bool:
    return any(any(map(is_model_file, place.files())) for place, _ in _model_places(folder))


def find_task_files(
    folder: Folder, prefix: str, named: NamedFiles, graph: TaskGraph | None = None
) -> VersionFiles | None:
    """None if the folder holds no model. Raises LoadError if it holds several."""
    if generative := find_generative_files(folder, prefix, graph):
        return generative
    for place, below in _model_places(folder):
        if main := pick_model_file([name for name in place.files() if not name.startswith(_TOKENIZER_MODELS)]):
            model = model_files(place, prefix + below, main, named)
            return with_text_files(model, folder, prefix, TaskSource(len(below) > 0, graph))
    return gguf_files(folder, prefix, None, graph)


def as_task_with_tokenizer_nearby(model: VersionFiles, folder: Folder, prefix: str) -> VersionFiles:
    """For a model whose file was named, and not searched for."""
    if TOKENIZER not in folder.files() and isinstance(folder, LocalFolder) and folder.fingerprint(f"../{TOKENIZER}"):
        return with_text_files(model, folder.child(".."), f"{prefix}../", TaskSource(is_in_subfolder=True))
    return with_text_files(model, folder, prefix, TaskSource())


def with_text_files(model: VersionFiles, folder: Folder, prefix: str, task: TaskSource) -> VersionFiles:
    files = text_fingerprints(folder, prefix) | generative_fingerprints(folder, prefix)
    return model.with_files(files)._replace(task=task)


def text_fingerprints(folder: Folder, prefix: str) -> dict[str, Hashable | None]:
    modules = filter(is_module_folder, folder.folders())
    return {prefix + name: folder.fingerprint(name) for name in TEXT_FILES} | {
        f"{prefix}{name}/{CONFIG}": folder.child(name).fingerprint(CONFIG) for name in modules
    }


def task_graph_files(
    storage: Storage, folder: Folder, prefix: str, name: str, named: NamedFiles
) -> VersionFiles | None:
    """None unless the file exists and is a task's graph."""
    if (fingerprint := folder.fingerprint(name)) is None:
        return None
    own = {posixpath.join(prefix, name): fingerprint}
    if isinstance(folder, LocalFolder):
        path = Path(folder.path_of(name))
    else:
        # Under this other spelling, its download does not displace that of a whole graph with its handlers.
        path = storage.fetch(VersionFiles.of(f"./{prefix}{name}", own))
    try:
        if not (graph := _task_graph(path, fingerprint)):
            return None
        location = posixpath.normpath(posixpath.join(posixpath.dirname(name), graph.models_path))
        location, gguf = posixpath.split(location) if is_gguf(location) else (location, None)
        location = location or "."
        if isinstance(folder, LocalFolder):
            place: Folder = LocalFolder(location := folder.path_of(location))
            below = f"{posixpath.abspath(location)}/"
        else:
            _refuse_what_reaches_outside(graph, location)
            parts = [] if location == "." else location.split("/")
            place, below = reduce(lambda above, part: above.child(part), parts, folder), "/".join([*parts, ""])
            below = prefix + below
        if not (
            found := gguf_files(place, below, gguf, graph) if gguf else find_task_files(place, below, named, graph)
        ):
            raise LoadError(passed_over.no_model_in(place, f"models_path {short_repr(graph.models_path)}", TASK_MODEL))
        return found.with_files(own)
    except LoadError as error:
        return VersionFiles("", (), str(error))


def _refuse_what_reaches_outside(graph: TaskGraph, location: str) -> None:
    """A graph in a bucket or on the hub may be a stranger's, and must not pick paths on this machine."""
    config = graph.settings.plugin_config
    if location.startswith(("/", "..")):
        raise LoadError(f"models_path {short_repr(graph.models_path)} leads out of the remote folder")
    if graph.settings.voices:
        raise LoadError(f"a graph from remote storage may not name voices; keep them in {VOICES}/ beside the model")
    if any("CACHE_DIR" in properties for properties in (config.common, *config.per_device.values())):
        raise LoadError("a graph from remote storage may not set CACHE_DIR; use --cache_dir")


@lru_cache(maxsize=256)
def _task_graph(path: Path, fingerprint: Hashable) -> TaskGraph | None:
    return read_task_graph(path)


def _model_places(folder: Folder) -> list[tuple[Folder, str]]:
    return [(folder, ""), *((folder.child(name), f"{name}/") for name in _EXPORT_FOLDERS if name in folder.folders())]


def _graph_files(place: Place, name: str) -> VersionFiles | None:
    return task_graph_files(place.storage, place.folder, place.prefix, name, place.named)


def _from_file(place: Place, name: str) -> VersionFiles | None:
    return gguf_files(place.folder, place.prefix, name)


def _in_folder(place: Place) -> VersionFiles | None:
    """Unless a task is asked for, a handler or a single network comes first."""
    folder, files = place.folder, place.folder.files()
    is_below = not any(map(is_model_file, files)) and (is_text_model(folder) or any(map(is_gguf, files)))
    is_task = place.entry.settings.asks_for_task or (
        HANDLER_FILE not in files and (main_generative_file(folder) or (is_below and not inner_model(place)))
    )
    return find_task_files(folder, place.prefix, place.named) if is_task else None


TASK_GRAPH = Format((".pbtxt",), _graph_files, partial(at_graph_path, _graph_files), GRAPH_FILE.__eq__)
TASK = Format((".gguf",), _from_file, _in_folder, is_gguf, ".gguf")
