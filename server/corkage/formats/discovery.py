"""Finds models and their versions in a folder, wherever it is stored."""

import os
from collections.abc import Container, Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.config.triton_config import TRITON_CONFIG, TritonConfig, read_triton_config
from corkage.engines.files import SAVED_MODEL, is_gguf, is_model_file, pick_model_file
from corkage.errors import LoadError, short_repr
from corkage.formats import passed_over
from corkage.formats.code_files import HANDLER_FILE, graph_files, handler_files, pipeline_files
from corkage.formats.generative_files import gguf_files, main_generative_file
from corkage.formats.model_files import NamedFiles, fingerprint_below, model_files
from corkage.formats.task_files import (
    as_task_with_tokenizer_nearby,
    find_task_files,
    is_text_model,
    task_graph_files,
    with_text_files,
)
from corkage.storage.interface import Folder, Storage, StorageError, TaskSource, VersionFiles
from corkage.storage.local import LocalFolder
from corkage.storage.locations import is_remote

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
    search = _Search(storage, entry, named)
    if _lies_apart(entry.settings):
        graph = search.graph_in(LocalFolder(entry.settings.base_path), "")
        if not graph:
            raise StorageError(f"{entry.settings.graph_path} does not exist")
        return _selected(entry, {1: graph})
    root, file_name = storage.list_root(force=force)
    if file_name is not None:
        return _selected(entry, {1: search.single_file(root, "", file_name)})
    if graph := search.graph_in(root, ""):
        return _selected(entry, {1: graph})

    entry, warnings = _with_triton_config(entry, storage, root) if TRITON_CONFIG in root.files() else (entry, [])
    if "ensemble_scheduling" in entry.triton.unused_keys:
        return ModelScan(entry, {}, error=passed_over.ENSEMBLE)
    folders, search = _version_folders(root), search._replace(entry=entry)
    sources = {int(name): search.in_folder(root.child(name), f"{name}/") for name in folders}
    if not sources and (any(map(_is_servable, root.files())) or is_text_model(root) or main_generative_file(root)):
        sources = {1: search.in_folder(root, "")}
    if not sources and "graph_path" in entry.settings.model_fields_set:
        raise StorageError(f"{os.path.join(entry.settings.base_path, entry.settings.graph_path)} does not exist")
    if not sources:
        return ModelScan(entry, {}, error=passed_over.no_version_in(root, entry.settings.base_path))
    if labels := {name: fingerprint_below(root, name) for name in entry.triton.label_files.values()}:
        sources = {version: each if each.error else each.with_files(labels) for version, each in sources.items()}
    return _selected(entry, sources, (*warnings, *passed_over.misnamed_versions(root, folders)))


def find_models(root: Folder, known: Container[str] = (), prefix: str = "") -> Iterator[tuple[str, str]]:
    """The name and the path below the root of each model in a repository. Nested folders give names with slashes."""
    for name in sorted(root.folders()):
        try:
            folder = root.child(name)
            versions, has_own_file = _version_folders(folder), any(map(_is_servable, folder.files()))
        except StorageError:
            # An unreadable folder, such as lost+found, must not hide the others. A known model there stays listed.
            if prefix + name in known:
                yield prefix + name, prefix + name
            continue
        if versions or has_own_file or main_generative_file(folder):
            yield prefix + name, prefix + name
        if not has_own_file and not versions and prefix.count("/") + 1 < _DEEPEST_NAME:
            yield from find_models(folder, known, f"{prefix}{name}/")
    if not prefix:
        yield from ((name.rpartition(".")[0], name) for name in sorted(root.files()) if is_model_file(name))


def is_one_model(root: Folder) -> bool:
    """Whether the folder is a model's own, and not a repository."""
    if {TRITON_CONFIG, SAVED_MODEL, "graph.pbtxt"}.intersection(root.files()) or is_text_model(root):
        return True
    if main_generative_file(root):
        return True
    found, versions = [path for _, path in find_models(root)], _version_folders(root)
    if not found:
        return HANDLER_FILE in root.files()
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
    if plain or any(map(_is_servable, root.files())):
        return plain
    return [name for name in numbers if int(name) and any(map(_is_servable, root.child(name).files()))]


def _is_servable(name: str) -> bool:
    return is_model_file(name) or is_gguf(name) or name in (HANDLER_FILE, "graph.pbtxt")


class _Search(NamedTuple):
    """Finds the files of one version of an entry. `prefix` is always the path of `folder` below the storage's root."""

    storage: Storage
    entry: ModelEntry
    named: NamedFiles

    def graph_in(self, folder: Folder, prefix: str) -> VersionFiles | None:
        name = self.entry.settings.graph_path
        # Checking the existing listing first saves most polls a file lookup.
        return self._graph(folder, prefix, name) if "/" in name or name in folder.files() else None

    def _graph(self, folder: Folder, prefix: str, name: str) -> VersionFiles | None:
        of_task = task_graph_files(self.storage, folder, prefix, name, self.named)
        return of_task or graph_files(folder, prefix, name, self.entry.settings)

    def single_file(self, folder: Folder, prefix: str, name: str) -> VersionFiles:
        if name.endswith(".py"):
            return handler_files(folder, prefix, name, owns_folder=bool(prefix))
        if name.endswith(".pbtxt") and (graph := self._graph(folder, prefix, name)):
            return graph
        if is_gguf(name) and (gguf := gguf_files(folder, prefix, name)):
            return gguf
        if name.endswith(".pdiparams"):
            name = name.removesuffix(".pdiparams") + ".pdmodel"
        if not is_model_file(name):
            return VersionFiles(name, (), passed_over.not_a_model(name))
        model = model_files(folder, prefix, name, self.named)
        return as_task_with_tokenizer_nearby(model, folder, prefix) if self.entry.settings.asks_for_task else model

    def in_folder(self, folder: Folder, prefix: str) -> VersionFiles:
        try:
            return self.graph_in(folder, prefix) or self._without_graph(folder, prefix)
        except LoadError as error:
            return VersionFiles("", (), str(error))

    def _without_graph(self, folder: Folder, prefix: str) -> VersionFiles:
        entry, named = self.entry, self.named
        *parents, wanted = entry.triton.model_file.split("/")
        while parents and parents[0] in folder.folders():
            folder, prefix = folder.child(parents[0]), f"{prefix}{parents.pop(0)}/"
        files = () if parents else folder.files()
        if wanted in files:
            return self.single_file(folder, prefix, wanted)
        is_task = entry.settings.asks_for_task or (main_generative_file(folder) and HANDLER_FILE not in files)
        if not wanted and is_task and (task := find_task_files(folder, prefix, named)):
            return task
        if not wanted and (main := pick_model_file(files)):
            model = model_files(folder, prefix, main, named)
            # A numbered version is laid out for KServe, and settings such as `shape` only make sense for tensors.
            is_bare = not prefix and is_text_model(folder) and not entry.settings.reshaping_settings
            return with_text_files(model, folder, prefix, TaskSource(is_implied=True)) if is_bare else model
        if not wanted and HANDLER_FILE in files:
            return handler_files(folder, prefix, HANDLER_FILE, owns_folder=True)
        # Triton keeps a model of several files in a folder such as model.savedmodel/ or model.onnx/.
        inner = [name for name in folder.folders() if name == wanted or (not wanted and name.startswith("model."))]
        if len(inner) == 1 and (main := pick_model_file(folder.child(inner[0]).files())):
            return model_files(folder.child(inner[0]), f"{prefix}{inner[0]}/", main, named)
        if (
            not wanted
            and (is_text_model(folder) or any(map(is_gguf, files)))
            and (task := find_task_files(folder, prefix, named))
        ):
            return task
        expected = (
            f"{short_repr(entry.triton.model_file)}, the default_model_filename in {TRITON_CONFIG}"
            if wanted
            else passed_over.FORMATS
        )
        raise LoadError(passed_over.no_model_in(folder, f"the folder {prefix or './'}", expected))
