"""Runs in a handler's process, and records which files it reads as it starts and which of those it writes."""

import json
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from corkage.servables.python.inotify import files_read_below

# HELD means open for reading and writing, like a database, so a change may or may not be the handler's own.
READ, HELD, WRITTEN = "read", "held", "written"
# Libraries read files in these folders for themselves, so a change there does not change the model.
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/run", "/var/run", "/etc", "/usr/lib", "/usr/share", "~/.cache")
# This maps each Python audit event that changes files to the positions of the paths among its arguments.
_CHANGING_EVENTS = {"os.rename": (0, 1), "os.remove": (0,), "os.truncate": (0,), "os.utime": (0,), "os.symlink": (1,)}
_CHANGING_EVENTS |= {"os.mkdir": (0,), "os.rmdir": (0,), "os.link": (1,)}
# These list the folders on `sys.path`, in search of modules and packages.
_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources")


class FileJournal:
    """Appends a handler's file use to a journal, so that the server can tell outside changes from the handler's own."""

    def __init__(self, journal: str, folder: str) -> None:
        self._folder, self._is_starting = folder, True
        self._descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
        # For each kind of use, this holds each file's change time from just before its first use of that kind.
        self._uses: dict[str, dict[str, int]] = {READ: {}, HELD: {}, WRITTEN: {}}

    @contextmanager
    def starting(self) -> Iterator[None]:
        began = time.time_ns()
        # Audit hooks miss files that native code opens, such as a model that an engine reads, so inotify is used too.
        with files_read_below(self._folder) as read_natively:
            sys.addaudithook(self._observe)
            yield
        self._is_starting = False
        libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        elsewhere = tuple(os.path.expanduser(f"{folder}/") for folder in (*_SYSTEM_FOLDERS, *libraries))
        # The handler's own environment may lie within its folder.
        within = (f"{sys.prefix}/",) if sys.prefix.startswith(f"{self._folder}/") else ()
        # Every program adds names to this folder.
        temporary = os.path.join(os.environ.get("TMPDIR") or "/tmp", "")
        read = self._uses[READ] = {
            path: moment
            for path, moment in (dict.fromkeys(read_natively, began) | self._uses[HELD] | self._uses[READ]).items()
            if (path.startswith(f"{self._folder}/") or not path.startswith(elsewhere))
            and not path.startswith(within)
            and path != temporary
            and not path.endswith((".py", ".pyc"))
            and (path.endswith("/") or not os.path.isdir(path))
        }
        for kind, paths in self._uses.items():
            self._note(kind, {path: paths[path] for path in paths.keys() & read.keys()})

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            flags = arguments[2]
            is_written = flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
            self._use(arguments[0], WRITTEN if is_written else HELD if flags & os.O_RDWR else READ)
        elif event in ("os.listdir", "os.scandir"):
            if self._is_starting and not sys._getframe(1).f_globals.get("__name__", "").startswith(_IMPORT_MACHINERY):
                self._use(arguments[0] or ".", READ, is_listing=True)
        elif event == "sqlite3.connect":
            self._use(str(arguments[0]).removeprefix("file:").partition("?")[0], HELD)
        else:
            for place in _CHANGING_EVENTS.get(event, ()):
                self._use(arguments[place], WRITTEN)

    def _use(self, given: Any, kind: str, *, is_listing: bool = False) -> None:
        """Records a use before the file is touched, so that the server never sees a change before its record.

        A path that ends with a slash stands for the names in a folder. They are the handler's own once it adds to them.
        """
        if not self._is_starting and (kind == READ or not self._uses[READ]):
            return
        # An error in an audit hook would be raised in the handler's own code.
        with suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(given))
            self._record(os.path.join(path, "") if is_listing else path, kind)
            if kind != READ:
                self._record(os.path.join(os.path.dirname(path), ""), WRITTEN)

    def _record(self, path: str, kind: str) -> None:
        if path not in self._uses[kind] and (self._is_starting or path in self._uses[READ]):
            self._uses[kind][path] = moment = os.stat(path).st_ctime_ns if os.path.exists(path) else 0
            if not self._is_starting:
                self._note(kind, {path: moment})

    def _note(self, kind: str, paths: dict[str, int]) -> None:
        if paths:
            # The line goes out in one write, since every process of the servable appends to the same file.
            os.write(self._descriptor, f"{json.dumps([kind, paths])}\n".encode())
