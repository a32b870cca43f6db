"""A model's files as they were when it was loaded, for a process that has to read them again later."""

import math
from collections.abc import Iterable
from pathlib import Path

from corkage.errors import LoadError
from corkage.storage.file_copy import FileCopy
from corkage.storage.fingerprints import fingerprint_of


class LoadedFiles:
    """Make it before the load. Its methods block."""

    def __init__(self, files: Iterable[Path], *, is_download: bool) -> None:
        self._files, self._is_download = list(files), is_download
        self._as_loaded = self._look()

    def are_unchanged(self) -> bool:
        return self._look() == self._as_loaded

    def copy(self, cache_folder: Path, most_bytes: float = math.inf) -> FileCopy:
        """Raises LoadError, whose text completes "the files ..."."""
        if self.are_unchanged():
            try:
                copy = FileCopy(self._files, cache_folder, is_download=self._is_download, most_bytes=most_bytes)
            except OSError as error:
                raise LoadError(f"cannot be copied: {error.strerror}") from None
            if self.are_unchanged():
                return copy
            copy.close()
        raise LoadError("have changed since it was loaded")

    def _look(self) -> list[object]:
        # A hard link to a download moves its change time, which is the first part of a fingerprint.
        start = 1 if self._is_download else 0
        return [(fingerprint_of(str(file)) or ())[start:] for file in self._files]
