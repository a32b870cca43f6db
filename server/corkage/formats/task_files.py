"""Which files make a task: a model, its tokenizer, the JSON beside them, and perhaps a graph.pbtxt."""

import posixpath
from collections.abc import Hashable
from functools import lru_cache, partial, reduce
from pathlib import Path, PurePosixPath

from corkage.engines.files import is_gguf, is_model_file, pick_model_file
from corkage.errors import LoadError, short_repr
from corkage.formats import passed_over
from corkage.formats.code_files import HANDLER_FILE, at_graph_path
from corkage.formats.format import Fingerprints, Format, Place, TaskSource, VersionFiles
from corkage.formats.generative_files import (
    export_fingerprints,
    generative_fingerprints,
    gguf_files,
    main_generative_file,
)
from corkage.formats.model_files import inner_model, model_files
from corkage.storage.interface import Folder
from corkage.storage.local import LocalFolder
from corkage.tasks.graph_file import GRAPH_FILE, TaskGraph, read_task_graph
from corkage.tasks.model_folder import CONFIG, PREPROCESSOR, TEXT_FILES, TOKENIZER, VOICES, is_module_folder

# Repositories on the hub keep their exports in these folders, and the tokenizer above them.
_EXPORT_FOLDERS = ("openvino", "onnx")
TASK_MODEL = "an IR, ONNX or GGUF model"
_TOKENIZER_MODELS = ("openvino_tokenizer.", "openvino_detokenizer.")


def is_text_model(folder: Folder) -> bool:
    """Whether transformers has left its files here, beside a model that can be served or above one."""
    return TOKENIZER in folder.files() and CONFIG in folder.files() and has_export(folder)


def is_task_model(folder: Folder) -> bool:
    """The same, for a model that takes texts or images."""
    files = folder.files()
    return (TOKENIZER in files or PREPROCESSOR in files) and CONFIG in files and has_export(folder)


def has_export(folder: Folder) -> bool:
    return any(is_model_file(name) for each in _model_places(Place(folder)) for name in each.folder.files())


def find_task_files(place: Place) -> VersionFiles | None:
    """None if the folder holds no model. Raises LoadError if it holds several."""
    if main := main_generative_file(place.folder):
        return place.version(main).with_files(export_fingerprints(place))._replace(task=TaskSource())
    for each in _model_places(place):
        if main := pick_model_file([name for name in each.folder.files() if not name.startswith(_TOKENIZER_MODELS)]):
            return with_text_files(model_files(each, main), place, TaskSource(is_in_subfolder=each is not place))
    return gguf_files(place)


def as_task_with_tokenizer_nearby(model: VersionFiles, place: Place) -> VersionFiles:
    """For a model whose file was named, and not searched for."""
    folder = place.folder
    task = place.entry.settings.task
    needed = PREPROCESSOR if task and task.takes_images else TOKENIZER
    if needed not in folder.files() and isinstance(folder, LocalFolder) and folder.fingerprint(f"../{needed}"):
        return with_text_files(model, place.child(".."), TaskSource(is_in_subfolder=True))
    return with_text_files(model, place, TaskSource())


def with_text_files(model: VersionFiles, place: Place, task: TaskSource) -> VersionFiles:
    return model.with_files(text_fingerprints(place) | generative_fingerprints(place))._replace(task=task)


def text_fingerprints(place: Place) -> Fingerprints:
    found = place.fingerprints(TEXT_FILES)
    for name in filter(is_module_folder, place.folder.folders()):
        found |= place.child(name).fingerprints([CONFIG])
    return found


def task_graph_files(place: Place, name: str) -> VersionFiles | None:
    """None unless the file exists and is a task's graph."""
    if (fingerprint := place.folder.fingerprint(name)) is None:
        return None
    own = {posixpath.join(place.prefix, name): fingerprint}
    if isinstance(place.folder, LocalFolder):
        path = Path(place.folder.path_of(name))
    else:
        assert place.storage
        # Under this other spelling, its download does not displace that of a whole graph with its handlers.
        path = place.storage.fetch(VersionFiles.of(f"./{place.prefix}{name}", own))
    try:
        graph = _task_graph(path, fingerprint)
        return _model_of(graph, place, name).with_files(own) if graph else None
    except LoadError as error:
        return VersionFiles("", (), str(error))


def _model_of(graph: TaskGraph, place: Place, graph_name: str) -> VersionFiles:
    location = posixpath.normpath(posixpath.join(posixpath.dirname(graph_name), graph.models_path))
    location, gguf = posixpath.split(location) if is_gguf(location) else (location, None)
    location = location or "."
    if isinstance(place.folder, LocalFolder):
        location = place.folder.path_of(location)
        place = place._replace(folder=LocalFolder(location), prefix=f"{posixpath.abspath(location)}/")
    else:
        _refuse_what_reaches_outside(graph, location)
        place = reduce(Place.child, PurePosixPath(location).parts, place)
    if not (found := gguf_files(place, gguf) if gguf else find_task_files(place)):
        raise LoadError(
            passed_over.no_model_in(place.folder, f"models_path {short_repr(graph.models_path)}", TASK_MODEL)
        )
    assert found.task
    return found._replace(task=found.task._replace(graph=graph))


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


def _model_places(place: Place) -> list[Place]:
    return [place, *(place.child(name) for name in _EXPORT_FOLDERS if name in place.folder.folders())]


def _in_folder(place: Place) -> VersionFiles | None:
    """Unless a task is asked for, a handler or a single network comes first."""
    folder, files = place.folder, place.folder.files()
    is_below = not any(map(is_model_file, files)) and (is_task_model(folder) or any(map(is_gguf, files)))
    is_task = place.entry.settings.asks_for_task or (
        HANDLER_FILE not in files and (main_generative_file(folder) or (is_below and not inner_model(place)))
    )
    return find_task_files(place) if is_task else None


TASK_GRAPH = Format((".pbtxt",), task_graph_files, partial(at_graph_path, task_graph_files), GRAPH_FILE.__eq__)
TASK = Format((".gguf",), gguf_files, _in_folder, is_gguf, ".gguf")
