"""Looks at one model's storage, as often as polls ask, and remembers enough to make that cheap."""

import logging
from functools import partial
from pathlib import Path

from corkage.config.config_file import ModelEntry
from corkage.formats.discovery import ModelScan, find_versions
from corkage.formats.locations import open_storage
from corkage.lifecycle.data_files import DataFiles
from corkage.storage.fingerprints import ScanCache
from corkage.storage.interface import Storage, StorageError

log = logging.getLogger(__name__)

ScanResult = ModelScan | StorageError


class Scanner:
    """Finds a model's versions and their files, including the files that only a load has revealed."""

    def __init__(self, cache_dir: Path | None) -> None:
        self._cache_dir = cache_dir
        self._storage: tuple[str, Storage] | None = None
        self._cache: ScanCache[ModelScan] = ScanCache()
        # Each main file that has been read has the names of the files that hold its weights.
        self.weight_files: dict[str, list[str]] = {}
        # Each version that is Python code has the files that it read as it started.
        self.data_files: dict[int, DataFiles] = {}

    def storage(self, entry: ModelEntry) -> Storage:
        location, opened = entry.settings.base_path, self._storage
        if opened is None or opened[0] != location:
            opened = self._storage = location, open_storage(location, self._cache_dir)
        return opened[1]

    def note_weight_files(self, main: str, names: list[str]) -> bool:
        """Tells whether that is news, and so whether earlier scans have missed files."""
        if is_news := names != self.weight_files.get(main, []):
            self.weight_files[main], self._cache = names, ScanCache()
        return is_news

    def scan(self, entry: ModelEntry | None, *, force: bool = False) -> ScanResult:
        """Blocks. With `force`, nothing that an earlier scan saw is trusted."""
        if entry is None:
            return ModelScan(None, {})
        try:
            search = partial(find_versions, storage := self.storage(entry), entry, self.weight_files, force=force)
            found = self._cache.repeat(entry, search, force=force)
            if storage.warnings:
                found = found._replace(warnings=found.warnings + storage.warnings)
            changed = {
                version: found.sources[version]._replace(changed_data=changes)
                for version, files in list(self.data_files.items())
                if version in found.sources and (changes := files.changes(force=force))
            }
            return found._replace(sources=found.sources | changed) if changed else found
        except StorageError as error:
            return error
        except Exception as error:  # Whatever one model's files hold, the others go on.
            log.debug("Looking for the files of %r raised", entry.settings.name, exc_info=True)
            return StorageError(f"{type(error).__name__}: {error}")
