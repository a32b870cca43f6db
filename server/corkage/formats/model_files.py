"""Which files make a model, wherever they are stored."""

import posixpath
from collections.abc import Hashable

from corkage.engines.files import SAVED_MODEL, companion_names, pick_model_file
from corkage.formats.format import Place, VersionFiles
from corkage.storage.interface import Folder


def model_files(place: Place, main: str) -> VersionFiles:
    weights = place.named.get(place.prefix + main, ())
    more = {place.prefix + posixpath.normpath(name): fingerprint_below(place.folder, name) for name in weights}
    if main == SAVED_MODEL:
        for part in map(place.child, {"variables", "assets"}.intersection(place.folder.folders())):
            more |= part.fingerprints(part.folder.files())
    return place.version(main, *companion_names(main)).with_files(more)


def inner_model(place: Place) -> VersionFiles | None:
    """Triton keeps a model of several files in a folder such as model.savedmodel/ or model.onnx/."""
    names = [name for name in place.folder.folders() if name.startswith("model.")]
    return model_in(place.child(names[0])) if len(names) == 1 else None


def model_in(place: Place) -> VersionFiles | None:
    """Raises LoadError if the folder holds several."""
    main = pick_model_file(place.folder.files())
    return model_files(place, main) if main else None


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
