"""In a handler's process: notes which files it reads as it starts, and which of those it writes itself."""

import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from corkage.servables.python.inotify import files_read_below

READ, WRITTEN = "read", "written"
# Libraries read these for themselves, and a change to one is no change to the model.
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/run", "/var/run", "/etc", "/usr/lib", "/usr/share", "~/.cache")
# For each of Python's audit events that changes files, the places of their paths among its arguments.
_CHANGING_EVENTS = {"os.rename": (0, 1), "os.remove": (0,), "os.truncate": (0,), "os.utime": (0,), "os.symlink": (1,)}


class FileJournal:
    def __init__(self, journal: str, folder: str) -> None:
        self._folder, self._is_starting = folder, True
        self._descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
        self._read: set[str] = set()
        self._written: set[str] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        sys.addaudithook(self._observe)
        # Python does not see what a library opens in native code, such as an engine its model.
        with files_read_below(self._folder) as read_natively:
            yield
        self._is_starting = False
        libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        elsewhere = tuple(os.path.expanduser(f"{folder}/") for folder in (*_SYSTEM_FOLDERS, *libraries))
        self._read = {
            path
            for path in self._read | read_natively
            if (path.startswith(f"{self._folder}/") or not path.startswith(elsewhere))
            and not path.endswith((".py", ".pyc"))
            and not os.path.isdir(path)
        }
        self._note(WRITTEN, self._read & self._written)
        self._note(READ, self._read)

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._touch(arguments[0], is_write=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "sqlite3.connect":
            self._touch(arguments[0], is_write=True)
        else:
            for place in _CHANGING_EVENTS.get(event, ()):
                self._touch(arguments[place], is_write=True)

    def _touch(self, given: Any, *, is_write: bool) -> None:
        """It runs before the file is touched, so the server never sees a change that it has not been told of."""
        if not self._is_starting and not (is_write and self._read):
            return
        # An error in an audit hook would be raised in the handler's own code.
        with suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(given))
            if self._is_starting:
                (self._written if is_write else self._read).add(path)
            elif path in self._read:
                self._note(WRITTEN, {path})

    def _note(self, kind: str, paths: set[str]) -> None:
        if paths:
            # In one write, since every process of the servable appends to the same file.
            os.write(self._descriptor, f"{json.dumps([kind, sorted(paths)])}\n".encode())
        if kind == WRITTEN:
            self._read -= paths
