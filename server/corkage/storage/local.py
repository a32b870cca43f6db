"""Files on this machine. Polling runs through here for every model, so it uses `os` directly, not `pathlib`."""

import os
from collections.abc import Collection, Hashable
from contextlib import suppress
from pathlib import Path

from corkage.errors import suggestion
from corkage.storage.fingerprints import fingerprint_of
from corkage.storage.interface import Folder, StorageError, StoredFiles


class LocalFolder:
    """A folder on the local disk. It is listed once, on first use."""

    __slots__ = ("_entries", "_path")

    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: tuple[list[str], list[str]] | None = None

    def files(self) -> Collection[str]:
        return (self._entries or self._scan())[0]

    def folders(self) -> Collection[str]:
        return (self._entries or self._scan())[1]

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(f"{self._path}/{name}")

    def path_of(self, name: str) -> str:
        return name if name.startswith("/") else f"{self._path}/{name}"

    def fingerprint(self, name: str) -> Hashable | None:
        return fingerprint_of(self.path_of(name))

    def require_whole(self) -> None:
        """A local folder is listed whole or not at all."""

    def _scan(self) -> tuple[list[str], list[str]]:
        # Record the folder's fingerprint for ScanCache, since it changes when entries are added or removed.
        fingerprint_of(self._path)
        files, folders = self._entries = [], []
        try:
            with os.scandir(self._path) as entries:
                for entry in entries:
                    # A circular link raises OSError. Skip it, so that it does not hide the other entries.
                    with suppress(OSError):
                        if entry.name[0] != "." and (entry.is_file() or entry.is_dir()):
                            (files if entry.is_file() else folders).append(entry.name)
        except OSError as error:
            raise StorageError(f"{self._path}: {error.strerror}") from None
        return self._entries


class LocalStorage:
    """The storage for a local folder or file, which is read in place."""

    warnings = ()

    def __init__(self, path: str) -> None:
        self._path = path
        self._parent, self._name = os.path.split(os.path.abspath(path))

    def list_root(self, *, force: bool) -> tuple[Folder, str | None]:
        if os.path.isdir(self._path):
            return LocalFolder(self._path), None
        if os.path.isfile(self._path):
            return LocalFolder(self._parent), self._name
        raise StorageError(f"{self._path} does not exist{self._hint()}")

    def fetch(self, source: StoredFiles) -> Path:
        return Path(self._path if os.path.isdir(self._path) else self._parent, source.main)

    def _hint(self) -> str:
        if "\\" in self._path:
            return " (separate folders with /, not with a backslash)"
        if "~" in Path(self._path).parts:
            return " (only a shell expands ~)"
        try:
            # A hidden entry is never served, and may be a download that is under way.
            return suggestion(self._name, [name for name in os.listdir(self._parent)[:1000] if name[0] != "."])
        except (OSError, ValueError):
            return ""
