"""The files that Python code read as it started, and whether they have changed since."""

import json
import os
import tempfile
from collections.abc import Collection, Hashable
from contextlib import suppress
from pathlib import Path
from typing import IO

from corkage.servables.python.file_journal import HELD, READ, WRITTEN
from corkage.storage.fingerprints import fingerprint_of

# Each costs a system call, so the files of a handler that has more take turns.
_FILES_PER_POLL = 1000


class DataFiles:
    """One attempt to start a handler or a graph. Its processes append to the journal, in whichever worker they run."""

    def __init__(self, of_the_server: Collection["DataFiles"]) -> None:
        # Handlers that share a folder are seen to read each other's files, so what any of them writes is left out.
        self._all = of_the_server
        self._fingerprints: dict[str, Hashable] = {}
        self._polls = 0
        # These were found changed at the last poll, and are looked at whether or not it is their turn.
        self._changed: set[str] = set()
        self._own: set[str] = set()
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
        read = self._noted(READ)
        paths = sorted(read.keys() - self._noted(WRITTEN).keys() - set(ignored))
        self._fingerprints = {path: _state_of(path) for path in paths}
        # A file that changes during two starts in a row is written by the code, in a way that the journal misses.
        if not (before and before._outdated):
            changed = {path for path in paths if (now := fingerprint_of(path)) and now[0] > read[path]}
            self._outdated = changed - self._noted(HELD).keys()

    def changes(self, *, force: bool) -> tuple[tuple[str, Hashable], ...]:
        """Blocks. Gives the present fingerprint of each file that someone else has changed."""
        paths, self._polls = list(self._fingerprints), self._polls + 1
        turns = 1 if force else 1 + len(paths) // _FILES_PER_POLL
        due = {*paths[self._polls % turns :: turns], *self._changed, *self._outdated}
        now = {path: _state_of(path) for path in due}
        changed = {path for path, state in now.items() if state != self._fingerprints[path]} | self._outdated
        for each in list(self._all) if changed else ():
            changed -= each._noted(WRITTEN).keys()
            if not force:
                changed -= {
                    path
                    for path in changed & each._noted(HELD).keys()
                    if _is_same_file(now[path], self._fingerprints[path])
                }
        self._changed = changed
        return tuple((path, now[path]) for path in sorted(changed))

    def own(self) -> set[str]:
        """The files that the code has opened for writing."""
        return {*self._own, *self._noted(HELD), *self._noted(WRITTEN)}

    def only_read(self) -> list[Path]:
        return list(map(Path, self._fingerprints.keys() - self.own()))

    def newcomers(self) -> set[Path]:
        """Blocks. Gives the files that the code has looked for, or in whose folder, before they were there."""
        found: set[Path] = set()
        for path in self._fingerprints.keys() - self.own():
            before, now = self._fingerprints[path], _state_of(path)
            if isinstance(before, frozenset) and isinstance(now, frozenset):
                found.update(Path(path, name) for name in now - before)
            elif before is None and now is not None:
                found.add(Path(path))
        return found

    def watch_instead(self, original: "DataFiles") -> None:
        """For code that runs on a copy of its files. It is started again when the original ones change."""
        watched = original._fingerprints
        self._fingerprints, self._outdated = {path: watched[path] for path in watched.keys() - original.own()}, set()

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
        # Without the journal, the code's own writes would look like anyone else's.
        self._own = self.own()
        with suppress(OSError):
            if self._journal:
                self._journal.close()


def _state_of(path: str) -> Hashable:
    """A folder that the code has listed counts by its names, so saving a file in it by renaming changes nothing."""
    if not path.endswith("/"):
        return fingerprint_of(path)
    try:
        return frozenset(name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
    except OSError:
        return None


def _is_same_file(one: Hashable, other: Hashable) -> bool:
    """By their inodes, which differ once a file has been replaced and not only written to."""
    return isinstance(one, tuple) and isinstance(other, tuple) and one[3] == other[3]
