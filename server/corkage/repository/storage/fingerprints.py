"""Stamps of local files and folders, and skipping a search when none of those that it looked at has changed."""

import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

Result = TypeVar("Result")
Stamp = tuple[int, int, int, int]

# File systems round their times, so something this fresh may change again without its stamp showing it.
_TOO_FRESH_NANOSECONDS = 2 * 10**9
# A folder's stamp misses a few changes, such as a link in it that starts to lead somewhere.
_LONGEST_MEMORY_SECONDS = 30

_looked_at: ContextVar[dict[str, Stamp | None] | None] = ContextVar("looked_at", default=None)


def stamp_of(path: str) -> Stamp | None:
    stamp = _stamp(path)
    if (looked_at := _looked_at.get()) is not None:
        looked_at.setdefault(path, stamp)
    return stamp


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    # Copying tools can set the modification time back, but not the change time.
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


class LastSearch(Generic[Result]):
    """Checking stamps takes a third of the time of listing folders and making sense of them."""

    def __init__(self) -> None:
        self._last: tuple[object, float, list[str], list[Stamp | None], Result] | None = None

    def repeat(self, subject: object, search: Callable[[], Result], *, afresh: bool) -> Result:
        """What `search` gives. It is not run if it last ran for this very subject, and would find the same."""
        if self._last and not afresh:
            last_subject, expires, paths, stamps, result = self._last
            if last_subject is subject and time.monotonic() < expires and list(map(_stamp, paths)) == stamps:
                return result
        self._last = None
        looked_at: dict[str, Stamp | None] = {}
        trusted_before = time.time_ns() - _TOO_FRESH_NANOSECONDS
        token = _looked_at.set(looked_at)
        try:
            result = search()
        finally:
            _looked_at.reset(token)
        # A search of remote storage looks at no local file, and is never skipped.
        if looked_at and all(stamp is None or stamp[0] < trusted_before for stamp in looked_at.values()):
            expires = time.monotonic() + _LONGEST_MEMORY_SECONDS
            self._last = subject, expires, list(looked_at), list(looked_at.values()), result
        return result
