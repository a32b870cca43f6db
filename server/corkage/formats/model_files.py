"""Which files make a model, wherever they are stored."""

import posixpath
from collections.abc import Hashable

from corkage.engines.files import SAVED_MODEL, companion_names, pick_model_file
from corkage.formats.format import NamedFiles, Place, VersionFiles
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


def inner_model(place: Place) -> VersionFiles | None:
    """Triton keeps a model of several files in a folder such as model.savedmodel/ or model.onnx/."""
    names = [name for name in place.folder.folders() if name.startswith("model.")]
    return model_in(place.child(names[0])) if len(names) == 1 else None


def model_in(place: Place) -> VersionFiles | None:
    """Raises LoadError if the folder holds several."""
    main = pick_model_file(place.folder.files())
    return model_files(place.folder, place.prefix, main, place.named) if main else None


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
