"""Which files make a Python servable or a graph."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path

from corkage.config.config_file import ModelEntry
from corkage.errors import LoadError
from corkage.formats.format import Fingerprints, Format, Place, VersionFiles
from corkage.servables.graphs.from_pbtxt import translate_pbtxt
from corkage.servables.python.environment import REQUIREMENTS_FILE
from corkage.storage.interface import Folder, StorageError
from corkage.storage.local import LocalFolder
from corkage.tasks.graph_file import GRAPH_FILE

HANDLER_FILE = "model.py"
_DEEPEST_PACKAGE = 6


def _handler_files(place: Place, name: str, *, owns_folder: bool = False) -> VersionFiles:
    code = code_in(place, owns_folder=owns_folder or bool(place.prefix))
    return VersionFiles.of(place.prefix + name, code)


def _handler_in(place: Place) -> VersionFiles | None:
    return _handler_files(place, HANDLER_FILE, owns_folder=True) if HANDLER_FILE in place.folder.files() else None


def at_graph_path(from_file: Callable[[Place, str], VersionFiles | None], place: Place) -> VersionFiles | None:
    name = place.entry.settings.graph_path
    # Checking the existing listing first saves most polls a file lookup.
    return from_file(place, name) if "/" in name or name in place.folder.files() else None


def _graph_files(place: Place, name: str) -> VersionFiles | None:
    """The files of a graph and its handlers, or None if the graph file does not exist."""
    folder, prefix, settings = place.folder, place.prefix, place.entry.settings
    fingerprint = folder.fingerprint(name)
    if fingerprint is None:
        return None
    if not isinstance(folder, LocalFolder):
        return VersionFiles.of(prefix + name, code_in(place, owns_folder=True))
    fingerprints: Fingerprints = {
        os.path.join(prefix, name): fingerprint,
        os.path.join(prefix, settings.subconfig): folder.fingerprint(settings.subconfig),
    }
    return VersionFiles.of(
        os.path.join(prefix, name), fingerprints | _around(_handlers_of(folder.path_of(name), fingerprint))
    )


def pipeline_files(entry: ModelEntry) -> VersionFiles:
    nodes = entry.pipeline.nodes if entry.pipeline else []
    paths = [os.path.join(entry.settings.base_path, node.handler_path) for node in nodes if node.handler_path]
    return VersionFiles.of("", _around(paths))._replace(format=GRAPH)


@lru_cache(maxsize=256)
def _handlers_of(graph_path: str, fingerprint: Hashable) -> tuple[Path, ...]:
    try:
        return tuple(translate_pbtxt(Path(graph_path)).handlers)
    except LoadError:
        return ()


def _around(handlers: Iterable[str | Path]) -> Fingerprints:
    """The fingerprints of the code beside each handler, by absolute path."""
    fingerprints: Fingerprints = {}
    for folder in {os.path.dirname(os.path.abspath(path)) for path in handlers}:
        with suppress(StorageError):
            fingerprints |= code_in(Place(LocalFolder(folder), f"{folder}/"), owns_folder=False)
    return fingerprints


def code_in(place: Place, *, owns_folder: bool) -> Fingerprints:
    """The fingerprints of a folder's code, and of its data too if the folder has to be downloaded.

    On the local disk only the code is watched, since it may write files of its own.
    """
    return dict(_walk(place, everything=owns_folder and not isinstance(place.folder, LocalFolder)))


def everything_in(place: Place) -> Fingerprints:
    return dict(_walk(place, everything=True))


def _code_fingerprint(folder: Folder, name: str) -> Hashable | None:
    """Fingerprints local code by content, so a handler that rewrites a module on every start is not reloaded."""
    fingerprint = folder.fingerprint(name)
    if fingerprint and isinstance(folder, LocalFolder) and _is_code(name):
        return _digest(folder.path_of(name), fingerprint)
    return fingerprint


def _is_code(name: str) -> bool:
    return name.endswith(".py") or name == REQUIREMENTS_FILE


@lru_cache(maxsize=8192)
def _digest(path: str, fingerprint: Hashable) -> Hashable:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return fingerprint


def _walk(place: Place, *, everything: bool, depth: int = 0) -> Iterator[tuple[str, Hashable | None]]:
    folder = place.folder
    if everything:
        folder.require_whole()
    names = [name for name in folder.files() if everything or _is_code(name)]
    yield from ((place.prefix + name, _code_fingerprint(folder, name)) for name in names)
    # Descend only from folders that hold code, which keeps the scan out of data sets and virtual environments.
    for name in folder.folders() if everything or (names and depth < _DEEPEST_PACKAGE) else ():
        if name != "__pycache__" and (everything or name.isidentifier()):
            # A download must be whole, while a local folder that cannot be read holds no code that could be imported.
            with nullcontext() if everything else suppress(StorageError):
                yield from _walk(place.child(name), everything=everything, depth=depth + 1)


HANDLER = Format((".py",), _handler_files, _handler_in, HANDLER_FILE.__eq__, HANDLER_FILE, runs_code=True)
GRAPH = Format(
    (".pbtxt",), _graph_files, partial(at_graph_path, _graph_files), GRAPH_FILE.__eq__, GRAPH_FILE, runs_code=True
)
