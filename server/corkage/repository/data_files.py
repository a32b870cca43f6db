"""The files that Python code read as it started, and whether they have changed since."""

import json
import os
import tempfile
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import IO

from corkage.repository.storage.fingerprints import Fingerprint, fingerprint_of
from corkage.servables.python.file_journal import HELD, READ, WRITTEN

# Each costs every poll a system call.
_MOST_FILES = 1000


class DataFiles:
    """One attempt to start a handler or a graph. Its processes append to the journal, in whichever worker they run."""

    def __init__(self, of_the_server: set["DataFiles"]) -> None:
        # Handlers that share a folder are seen to read each other's files, so what any of them writes is left out.
        self._all = of_the_server
        self._fingerprints: dict[str, Fingerprint | None] = {}
        # These changed while the code started, after it had read them.
        self._outdated: set[str] = set()
        self._journal: IO[bytes] | None = None
        # Code also has to run where nothing can be written.
        with suppress(OSError):
            self._journal = tempfile.NamedTemporaryFile(prefix="corkage-")  # noqa: SIM115

    @property
    def journal(self) -> str | None:
        return self._journal.name if self._journal else None

    def take_fingerprints(self, ignored: Collection[str], before: "DataFiles | None") -> None:
        """`before` belongs to the loaded version that this one replaces."""
        self._all.add(self)
        read = self._noted(READ)
        paths = sorted(read.keys() - self._noted(WRITTEN).keys() - set(ignored))[:_MOST_FILES]
        self._fingerprints = {path: fingerprint_of(path) for path in paths}
        # A file that changes during two starts in a row is written by the code, in a way that the journal misses.
        if not (before and before._outdated):
            changed = {
                path for path, fingerprint in self._fingerprints.items() if fingerprint and fingerprint[0] > read[path]
            }
            self._outdated = changed - self._noted(HELD).keys()

    def changes(self, *, force: bool) -> tuple[tuple[str, Hashable], ...]:
        """Blocks. Gives the present fingerprint of each file that someone else has changed."""
        now = {path: fingerprint_of(path) for path in self._fingerprints}
        changed = {
            path for path, fingerprint in now.items() if fingerprint != self._fingerprints[path]
        } | self._outdated
        for each in list(self._all) if changed else ():
            changed -= each._noted(WRITTEN).keys()
            if not force:
                changed -= {
                    path
                    for path in changed & each._noted(HELD).keys()
                    if _is_same_file(now[path], self._fingerprints[path])
                }
        return tuple((path, now[path]) for path in sorted(changed))

    def _noted(self, kind: str) -> dict[str, int]:
        """For each file, the time of the last change to it that this use has seen."""
        # A poll's thread may still come here after the version has been freed.
        with suppress(ValueError, OSError):
            if self._journal:
                descriptor = self._journal.fileno()
                *lines, _ = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")
                uses = [use for noted, paths in map(json.loads, lines) if noted == kind for use in paths.items()]
                return dict(sorted(uses, reverse=True))
        return {}

    def close(self) -> None:
        self._all.discard(self)
        with suppress(OSError):
            if self._journal:
                self._journal.close()


def _is_same_file(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    """By their inodes, which differ once a file has been replaced and not only written to."""
    return bool(one and other and one[3] == other[3])
