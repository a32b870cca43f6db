"""Finds models and their versions in a folder, wherever it is stored."""

import os
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.config.triton_config import TRITON_CONFIG, TritonConfig, read_triton_config
from corkage.engines.files import SAVED_MODEL, is_model_file
from corkage.errors import LoadError, short_repr
from corkage.formats import passed_over
from corkage.formats.code_files import HANDLER_FILE, pipeline_files
from corkage.formats.format import Format, NamedFiles, Place, VersionFiles
from corkage.formats.generative_files import main_generative_file
from corkage.formats.library_files import MLFLOW_FILE, is_booster_file
from corkage.formats.model_files import fingerprint_below
from corkage.formats.network_files import NETWORK
from corkage.formats.table import FORMATS, GRAPHS, expected_files, has_loose_model, has_servable_file, holds_model
from corkage.formats.task_files import is_task_model
from corkage.storage.interface import Folder, Storage, StorageError, is_remote
from corkage.storage.local import LocalFolder

_DEEPEST_NAME = 3


class ModelScan(NamedTuple):
    """The result of scanning one model's storage: its versions, and any warnings or error."""

    # The entry includes the settings from the model's own config.pbtxt.
    entry: ModelEntry | None
    sources: dict[int, VersionFiles]
    # The warnings are about files, folders and keys that have no effect.
    warnings: tuple[str, ...] = ()
    # If nothing can be served, the error says why.
    error: str | None = None


def find_versions(storage: Storage, entry: ModelEntry, named: NamedFiles, *, force: bool) -> ModelScan:
    if entry.pipeline:
        return _selected(entry, {1: pipeline_files(entry)})
    if _lies_apart(entry.settings):
        graph = _graph_in(Place(LocalFolder(entry.settings.base_path), "", named, entry))
        if not graph:
            raise StorageError(f"{entry.settings.graph_path} does not exist")
        return _selected(entry, {1: graph})
    root, file_name = storage.list_root(force=force)
    place = Place(root, "", named, entry, storage)
    if file_name is not None:
        return _selected(entry, {1: _single_file(place, file_name)})
    if graph := _graph_in(place):
        return _selected(entry, {1: graph})

    entry, warnings = _with_triton_config(entry, storage, root) if TRITON_CONFIG in root.files() else (entry, [])
    if "ensemble_scheduling" in entry.triton.unused_keys:
        return ModelScan(entry, {}, error=passed_over.ENSEMBLE)
    folders, place, base_path = _version_folders(root), place._replace(entry=entry), entry.settings.base_path
    sources = {int(name): _version_in(place.child(name)) for name in folders}
    if not sources and holds_model(root):
        sources = {1: _version_in(place)}
    if not sources and "graph_path" in entry.settings.model_fields_set:
        raise StorageError(f"{os.path.join(base_path, entry.settings.graph_path)} does not exist")
    if not sources:
        expected = f"{base_path}/1/model.onnx or {base_path}/model.onnx, as {expected_files()}"
        return ModelScan(entry, {}, error=passed_over.no_model_in(root, base_path, expected))
    if labels := {name: fingerprint_below(root, name) for name in entry.triton.label_files.values()}:
        sources = {version: each if each.error else each.with_files(labels) for version, each in sources.items()}
    return _selected(entry, sources, (*warnings, *passed_over.misnamed_versions(root, folders)))


def find_models(
    root: Folder, known: Container[str] = (), prefix: str = "", skipped: Iterable[str] = ()
) -> Iterator[tuple[str, str]]:
    """The name and the path below the root of each model in a repository. Nested folders give names with slashes."""
    for name in sorted(set(root.folders()).difference(skipped)):
        try:
            folder = root.child(name)
            versions, has_own_file = _version_folders(folder), has_servable_file(folder)
        except StorageError:
            # An unreadable folder, such as lost+found, must not hide the others. A known model there stays listed.
            if prefix + name in known:
                yield prefix + name, prefix + name
            continue
        if versions or has_own_file or has_loose_model(folder) or main_generative_file(folder):
            yield prefix + name, prefix + name
        # A folder such as 01/ is a version, but those beside it may still be models of their own.
        if not has_own_file and all(each[0] == "0" for each in versions) and prefix.count("/") + 1 < _DEEPEST_NAME:
            yield from find_models(folder, known, f"{prefix}{name}/", versions)
    if not prefix:
        for is_model in (is_model_file, is_booster_file):
            yield from ((name.rpartition(".")[0], name) for name in sorted(root.files()) if is_model(name))


def is_one_model(root: Folder) -> bool:
    """Whether the folder is a model's own, and not a repository."""
    if {TRITON_CONFIG, SAVED_MODEL, MLFLOW_FILE, "graph.pbtxt"}.intersection(root.files()) or is_task_model(root):
        return True
    if main_generative_file(root):
        return True
    found, versions = [path for _, path in find_models(root)], _version_folders(root)
    if not found:
        return HANDLER_FILE in root.files() or has_loose_model(root)
    return all(path in versions and not _version_folders(root.child(path)) for path in found)


def _lies_apart(settings: ModelSettings) -> bool:
    """Beside an absolute `graph_path`, `base_path` only says where a subconfig may be, and need not exist."""
    is_absolute = os.path.isabs(settings.graph_path) and not is_remote(settings.base_path)
    return is_absolute and not os.path.isfile(settings.base_path)


def _selected(entry: ModelEntry, sources: dict[int, VersionFiles], warnings: tuple[str, ...] = ()) -> ModelScan:
    if entry.settings.model_version_policy.select(sources):
        return ModelScan(entry, sources, warnings)
    error = f"model_version_policy selects none of the versions {', '.join(map(str, sorted(sources)))}"
    return ModelScan(entry, sources, warnings, error)


def _with_triton_config(entry: ModelEntry, storage: Storage, root: Folder) -> tuple[ModelEntry, list[str]]:
    """Merges config.pbtxt into the entry, whose own settings win. Returns the new entry and any warnings."""
    fingerprint = root.fingerprint(TRITON_CONFIG)
    path = storage.fetch(VersionFiles.of(TRITON_CONFIG, {TRITON_CONFIG: fingerprint}))
    try:
        triton = _triton_config(path, fingerprint)
    except LoadError as error:
        return replace(entry, error=entry.error or str(error)), []
    settings = entry.settings
    if triton.version_policy and "model_version_policy" not in settings.model_fields_set:
        settings = settings.model_copy(update={"model_version_policy": triton.version_policy})
    if "dynamic_batching" in settings.model_fields_set or settings.has_auto_shape:
        triton = replace(triton, batching=None)
    if missing := sorted(name for name in triton.label_files.values() if not fingerprint_below(root, name)):
        problem = f"{TRITON_CONFIG} names the label file {short_repr(missing[0])}, which is not in its folder"
        return replace(entry, error=entry.error or problem), []
    return replace(entry, settings=settings, triton=triton), [triton.warning] if triton.warning else []


@lru_cache(maxsize=1024)
def _triton_config(path: Path, fingerprint: Hashable) -> TritonConfig:
    return read_triton_config(path)


def _version_folders(root: Folder) -> list[str]:
    """The version folders. Zero-padded ones, like TensorFlow's 00000123, count only if nothing else can be served."""
    numbers = sorted(name for name in root.folders() if name.isascii() and name.isdigit() and len(name) < 19)
    plain = [name for name in numbers if name[0] != "0"]
    if plain or has_servable_file(root):
        return plain
    return [name for name in numbers if int(name) and has_servable_file(root.child(name))]


def _search(formats: Iterable[Format], ask: Callable[[Format], VersionFiles | None]) -> VersionFiles | None:
    return next((files._replace(format=each) for each in formats if (files := ask(each))), None)


def _graph_in(place: Place) -> VersionFiles | None:
    return _search(GRAPHS, lambda each: each.in_folder(place))


def _single_file(place: Place, name: str) -> VersionFiles:
    fitting = (each for each in FORMATS if name.lower().endswith(each.suffixes))
    found = _search(fitting, lambda each: each.from_file(place, name))
    return found or VersionFiles(name, (), passed_over.not_a_model(name, expected_files()))


def _version_in(place: Place) -> VersionFiles:
    try:
        if wanted := place.entry.triton.model_file:
            return _graph_in(place) or _named_by_triton(place, wanted)
        if found := _search(FORMATS, lambda each: each.in_folder(place)):
            return found
        raise _no_model(place, expected_files())
    except LoadError as error:
        return VersionFiles("", (), str(error))


def _named_by_triton(place: Place, path: str) -> VersionFiles:
    *parents, name = path.split("/")
    while parents and parents[0] in place.folder.folders():
        place = place.child(parents.pop(0))
    if not parents and name in place.folder.files():
        return _single_file(place, name)
    if name in place.folder.folders() and (found := _search([NETWORK], lambda each: each.in_folder(place.child(name)))):
        return found
    raise _no_model(place, f"{short_repr(path)}, the default_model_filename in {TRITON_CONFIG}")


def _no_model(place: Place, expected: str) -> LoadError:
    return LoadError(passed_over.no_model_in(place.folder, f"the folder {place.prefix or './'}", expected))
