"""The interface between the repository and a place where model files live."""

from collections.abc import Collection, Hashable, Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from corkage.errors import LoadError


class StorageError(LoadError):
    """The storage is missing or cannot be reached. Its contents are unknown, so nothing is unloaded."""


class StoredFiles(Protocol):
    """Files by their paths below a storage's root, each with its fingerprint."""

    @property
    def main(self) -> str: ...

    @property
    def fingerprints(self) -> tuple[tuple[str, Hashable], ...]: ...


class Folder(Protocol):
    """A listing of one folder. Hidden entries are left out."""

    def files(self) -> Collection[str]: ...

    def folders(self) -> Collection[str]: ...

    def child(self, name: str) -> "Folder": ...

    def fingerprint(self, name: str) -> Hashable | None:
        """A value that changes whenever the file does, or None if there is no such file."""

    def require_whole(self) -> None:
        """Raises StorageError if the listing may lack entries whose names begin with a punctuation mark."""


class Storage(Protocol):
    """A place where a model's files live. Its methods block, so call them on a thread."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the last listing has passed over."""

    def list_root(self, *, force: bool) -> tuple[Folder, str | None]:
        """The root folder and, if the storage is a single file, that file's name in it.

        `force` is false for a routine poll, which may be answered from an earlier listing.
        """

    def fetch(self, source: StoredFiles) -> Path:
        """Makes the version's files available on the local disk, and returns the path of the main one."""


def is_remote(location: str) -> bool:
    return "://" in location


class StoredObject(NamedTuple):
    """The fingerprint of an object in a bucket."""

    size: int
    tag: str | None
    uploaded: datetime


class PartlyListed(NamedTuple):
    """In a listing, this stands under a folder's own path, beside those of its contents that could be listed."""

    reason: str


class Unlistable(NamedTuple):
    """In a listing, this takes the place of a folder's contents. It is an error only for whoever needs that folder."""

    reason: str


class ListedFolder:
    """A folder within a flat listing of paths."""

    def __init__(self, fingerprints: Mapping[str, Hashable]) -> None:
        if isinstance(own := fingerprints.get(""), Unlistable):
            raise StorageError(own.reason)
        self._gap = own.reason if isinstance(own, PartlyListed) else None
        self._files: dict[str, Hashable] = {}
        self._folders: dict[str, dict[str, Hashable]] = {}
        for path, fingerprint in fingerprints.items():
            name, slash, below = path.partition("/")
            # Skipping hidden and empty names also keeps a download from being written to `..` or an absolute path.
            if not name or name.startswith(".") or "\\" in name:
                continue
            if slash:
                self._folders.setdefault(name, {})[below] = fingerprint
            else:
                self._files[name] = fingerprint
        # Tools that imitate folders in a bucket leave an object under each folder's name, which is mostly empty.
        for name in self._files.keys() & self._folders.keys():
            if not (isinstance(stored := self._files[name], StoredObject) and stored.size and "." in name):
                del self._files[name]

    def files(self) -> Collection[str]:
        return self._files

    def folders(self) -> Collection[str]:
        return self._folders

    def child(self, name: str) -> "ListedFolder":
        return ListedFolder(self._folders.get(name, {}))

    def fingerprint(self, name: str) -> Hashable | None:
        return self._files.get(name)

    def require_whole(self) -> None:
        if self._gap:
            raise StorageError(self._gap)
