"""Fingerprints of local files and folders, and a cache that skips a scan while none of them has changed."""

import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

Result = TypeVar("Result")
Fingerprint = tuple[int, int, int, int]

# File systems round their times, so a file this fresh may change again without its fingerprint changing.
_TOO_FRESH_NANOSECONDS = 2 * 10**9
# A cached scan expires because a folder's fingerprint misses a few changes, such as a broken link in it becoming valid.
_LONGEST_MEMORY_SECONDS = 30

_looked_at: ContextVar[dict[str, Fingerprint | None] | None] = ContextVar("looked_at", default=None)


def fingerprint_of(path: str) -> Fingerprint | None:
    fingerprint = _fingerprint(path)
    if (looked_at := _looked_at.get()) is not None:
        looked_at.setdefault(path, fingerprint)
    return fingerprint


def has_grown(before: object, now: object) -> bool:
    """Whether both are fingerprints of one local file, to which bytes have been added."""
    match before, now:
        case (_, _, int(old_size), old_inode), (_, _, int(size), inode):
            return bool(inode == old_inode and size > old_size)
    return False


def _fingerprint(path: str) -> Fingerprint | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    # Copying tools can set the modification time back, but not the change time.
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


class ScanCache(Generic[Result]):
    """Remembers the last scan and the fingerprints of the paths that it read.

    Checking the fingerprints takes a third of the time of listing the folders and interpreting them.
    """

    def __init__(self) -> None:
        self._last: tuple[object, float, list[str], list[Fingerprint | None], Result] | None = None

    def repeat(self, subject: object, search: Callable[[], Result], *, force: bool) -> Result:
        """Returns the result of `search`, reusing the last one if `subject` is the same object and no path changed."""
        if self._last and not force:
            last_subject, expires, paths, fingerprints, result = self._last
            if (
                last_subject is subject
                and time.monotonic() < expires
                and list(map(_fingerprint, paths)) == fingerprints
            ):
                return result
        self._last = None
        looked_at: dict[str, Fingerprint | None] = {}
        trusted_before = time.time_ns() - _TOO_FRESH_NANOSECONDS
        token = _looked_at.set(looked_at)
        try:
            result = search()
        finally:
            _looked_at.reset(token)
        # A scan of remote storage reads no local file, so it is never cached.
        if looked_at and all(
            fingerprint is None or fingerprint[0] < trusted_before for fingerprint in looked_at.values()
        ):
            expires = time.monotonic() + _LONGEST_MEMORY_SECONDS
            self._last = subject, expires, list(looked_at), list(looked_at.values()), result
        return result
