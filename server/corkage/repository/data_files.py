"""The files that Python code read as it started, and whether they have changed since."""

import json
import os
import tempfile
import time
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import IO

from corkage.repository.storage.stamps import Stamp, stamp_of
from corkage.servables.python.file_journal import READ, WRITTEN

# Each costs every poll a system call.
_MOST_FILES = 1000


class DataFiles:
    """One attempt to start a handler or a graph. Its processes append to the journal, in whichever worker they run."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        self._stamps: dict[str, Stamp | None] = {}
        # These changed while the code started, so it may have read them either before or after.
        self._uncertain: set[str] = set()
        self._journal: IO[bytes] | None = None
        # Code also has to run where nothing can be written.
        with suppress(OSError):
            self._journal = tempfile.NamedTemporaryFile(prefix="corkage-")  # noqa: SIM115

    @property
    def journal(self) -> str | None:
        return self._journal.name if self._journal else None

    def take_stamps(self, ignored: Collection[str], before: "DataFiles | None") -> None:
        """Blocks. `before` is that of the instance which this one replaces."""
        paths = sorted(self._noted(READ) - self._noted(WRITTEN) - set(ignored))[:_MOST_FILES]
        self._stamps = {path: stamp_of(path) for path in paths}
        self._uncertain = {path for path, stamp in self._stamps.items() if stamp and stamp[0] >= self._began}
        # What changes during two starts in a row is written by the code, in a way that the journal does not show.
        self._uncertain -= before._uncertain if before else set()

    def changes(self) -> tuple[tuple[str, Hashable], ...]:
        """Blocks. The present stamp of each file that someone else has changed."""
        now = {path: stamp_of(path) for path in self._stamps}
        changed = {path for path, stamp in now.items() if stamp != self._stamps[path]} | self._uncertain
        own = self._noted(WRITTEN) if changed else set()
        return tuple((path, now[path]) for path in sorted(changed - own))

    def _noted(self, kind: str) -> set[str]:
        # A poll's thread may still come here after the instance has been freed.
        with suppress(ValueError, OSError):
            if self._journal:
                descriptor = self._journal.fileno()
                *lines, _ = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")
                return {path for noted, paths in map(json.loads, lines) if noted == kind for path in paths}
        return set()

    def close(self) -> None:
        with suppress(OSError):
            if self._journal:
                self._journal.close()
