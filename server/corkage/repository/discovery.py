"""Finds models and their versions in a folder, wherever it is stored."""

from collections.abc import Container, Iterator

from corkage.config.config_file import Entry
from corkage.config.model_settings import ModelSettings
from corkage.engines.files import MODEL_SUFFIXES, SAVED_MODEL, companion_names, is_model_file, pick_model_file
from corkage.errors import LoadError
from corkage.repository.code_files import HANDLER_FILE, graph_source, handler_source, pipeline_source
from corkage.repository.storage.interface import Folder, Source, Storage, StorageError

FORMATS = ".onnx, .xml with .bin, .pdmodel with .pdiparams, .pb, .tflite, model.py or graph.pbtxt"
# An ONNX model may keep its weights in files of any name, but not in these.
_NEVER_WEIGHTS = (
    *(".json", ".log", ".md", ".txt", ".yaml", ".yml", ".py", ".tmp", ".part", ".partial", ".crdownload", "~"),
    *(".safetensors", ".pt", ".pth", ".h5", ".msgpack", ".ot", "pytorch_model.bin", ".zip", ".gz", ".png", ".jpg"),
    *MODEL_SUFFIXES,
)
_DEEPEST_NAME = 3


def find_versions(storage: Storage, entry: Entry, *, asked: bool) -> dict[int, Source]:
    if entry.pipeline:
        return {1: pipeline_source(entry)}
    settings = entry.settings
    root, file_name = storage.look(asked=asked)
    if file_name is not None:
        return {1: _single_file(root, file_name, settings)}
    if graph := _graph_in(root, "", settings):
        return {1: graph}
    versions = {
        int(name): _in_folder(root.child(name), f"{name}/", settings) for name in root.folders() if _is_version(name)
    }
    if not versions and any(map(_is_servable, root.files())):
        return {1: _in_folder(root, "", settings)}
    return versions


def expected_layout(location: str) -> str:
    return f"{location} holds no model. Expected {location}/1/model.onnx or {location}/model.onnx, as {FORMATS}"


def find_models(root: Folder, known: Container[str] = (), prefix: str = "") -> Iterator[tuple[str, str]]:
    """The name and the path below the root of each model in a repository. Nested folders give names with slashes."""
    for name in sorted(root.folders()):
        folder = root.child(name)
        try:
            is_model = any(map(_is_version, folder.folders())) or any(map(_is_servable, folder.files()))
        except StorageError:
            # One unreadable folder, such as lost+found, does not hide the others. If it was a model, it still is.
            if prefix + name in known:
                yield prefix + name, prefix + name
            continue
        if is_model:
            yield prefix + name, prefix + name
        elif prefix.count("/") + 1 < _DEEPEST_NAME:
            yield from find_models(folder, known, f"{prefix}{name}/")
    if not prefix:
        yield from ((name.rpartition(".")[0], name) for name in sorted(root.files()) if is_model_file(name))


def _is_version(name: str) -> bool:
    return name.isascii() and name.isdigit() and name[0] != "0" and len(name) < 19


def _is_servable(name: str) -> bool:
    return is_model_file(name) or name in (HANDLER_FILE, "graph.pbtxt")


def _graph_in(folder: Folder, prefix: str, settings: ModelSettings) -> Source | None:
    # The listing is at hand, so this costs most polls nothing.
    may_exist = "/" in settings.graph_path or settings.graph_path in folder.files()
    return graph_source(folder, prefix, settings.graph_path, settings) if may_exist else None


def _single_file(folder: Folder, name: str, settings: ModelSettings) -> Source:
    if name.endswith(".py"):
        return handler_source(folder, "", name, owns_folder=False)
    if name.endswith(".pbtxt") and (graph := graph_source(folder, "", name, settings)):
        return graph
    if name.endswith(".pdiparams"):
        name = name.removesuffix(".pdiparams") + ".pdmodel"
    if not is_model_file(name):
        return Source(name, (), f"{name} is not a model that can be served. Expected {FORMATS}")
    return _source(folder, "", name, companion_names(name))


def _in_folder(folder: Folder, prefix: str, settings: ModelSettings) -> Source:
    try:
        if graph := _graph_in(folder, prefix, settings):
            return graph
        files = folder.files()
        main = pick_model_file(files)
        if main is None and HANDLER_FILE in files:
            return handler_source(folder, prefix, HANDLER_FILE, owns_folder=True)
        if main is None:
            raise LoadError(f"the folder {prefix} holds no model. Expected {FORMATS}")
        companions = [name for name in companion_names(main) if name in files]
        if main.lower().endswith(".onnx"):
            others = tuple(name for name in files if name != main and is_model_file(name))
            companions += [
                name for name in files if not name.lower().endswith(_NEVER_WEIGHTS) and not name.startswith(others)
            ]
        return _source(folder, prefix, main, companions)
    except LoadError as error:
        return Source("", (), str(error))


def _source(folder: Folder, prefix: str, main: str, companions: list[str]) -> Source:
    stamps = {prefix + name: folder.stamp(name) for name in (main, *companions)}
    if main == SAVED_MODEL:
        for name in {"variables", "assets"}.intersection(folder.folders()):
            child = folder.child(name)
            stamps |= {f"{prefix}{name}/{file}": child.stamp(file) for file in child.files()}
    return Source.of(prefix + main, stamps)
