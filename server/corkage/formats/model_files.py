"""Which files make a model, wherever they are stored."""

import posixpath
from collections.abc import Hashable

from corkage.engines.files import SAVED_MODEL, companion_names
from corkage.formats.format import NamedFiles, VersionFiles
from corkage.storage.interface import Folder


def model_files(folder: Folder, prefix: str, main: str, named: NamedFiles) -> VersionFiles:
    fingerprints = {prefix + name: folder.fingerprint(name) for name in (main, *companion_names(main))}
    fingerprints |= {
        prefix + posixpath.normpath(name): fingerprint_below(folder, name) for name in named.get(prefix + main, ())
    }
    if main == SAVED_MODEL:
        for name in {"variables", "assets"}.intersection(folder.folders()):
            child = folder.child(name)
            fingerprints |= {f"{prefix}{name}/{file}": child.fingerprint(file) for file in child.files()}
    return VersionFiles.of(prefix + main, fingerprints)


def fingerprint_below(folder: Folder, path: str) -> Hashable | None:
    """The fingerprint of a file below the folder, or None if it is missing or the path leads outside.

    The path may come from a downloaded file, so it is not trusted.
    """
    *parents, name = parts = posixpath.normpath(path).split("/")
    if {"", ".", ".."}.intersection(parts):
        return None
    for parent in parents:
        folder = folder.child(parent)
    return folder.fingerprint(name)
