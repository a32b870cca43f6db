"""Tells when only some of the files that hold one network have been replaced."""

import posixpath
from collections.abc import Collection, Iterator
from typing import NamedTuple

from corkage.engines.files import MODEL_SUFFIXES, SAVED_MODEL
from corkage.errors import LoadError, short_repr
from corkage.formats.format import VersionFiles
from corkage.storage.fingerprints import has_grown


class Accepted(NamedTuple):
    """The files that a version was last offered or loaded with, and that therefore belong together."""

    files: VersionFiles
    # Otherwise a file may have been unfinished.
    has_loaded: bool


def refuse_partial_replacement(before: Accepted, now: VersionFiles, weight_files: Collection[str]) -> None:
    """A graph often loads with the weights of another, and nothing in either file tells that they belong apart."""
    old, new = dict(before.files.fingerprints), dict(now.fingerprints)
    for group in _networks(now, weight_files):
        known = [name for name in group if name in old and name in new]
        changed = [name for name in known if old[name] != new[name]]
        if not before.has_loaded and all(has_grown(old[name], new[name]) for name in changed):
            continue
        if changed and (unchanged := [name for name in known if name not in changed]):
            one, other = (short_repr(posixpath.basename(names[0])) for names in (changed, unchanged))
            raise LoadError(
                f"{one} has changed and {other} has not, so they may not belong together; "
                f"replace or touch {other} too, or ask for a reload"
            )


def _networks(source: VersionFiles, weight_files: Collection[str]) -> Iterator[list[str]]:
    folder, main = posixpath.split(source.main)
    names = [name for name, _ in source.fingerprints]
    variables = [name for name in names if main == SAVED_MODEL and posixpath.dirname(name).endswith("variables")]
    yield [source.main, *variables, *(posixpath.normpath(posixpath.join(folder, name)) for name in weight_files)]
    for name in names:
        stem, suffix = posixpath.splitext(name)
        if weights := MODEL_SUFFIXES.get(suffix.lower()):
            yield [name, stem + weights]
