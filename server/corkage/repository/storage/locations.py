"""Opens the storage that a `base_path` names."""

from pathlib import Path

from corkage.repository.storage.interface import Storage, StorageError
from corkage.repository.storage.local import LocalStorage


def is_remote(location: str) -> bool:
    return "://" in location


def open_storage(location: str, cache_dir: Path | None) -> Storage:
    if not is_remote(location):
        return LocalStorage(location)
    raise StorageError(f"{location}: expected a local path")
