"""The one desired state, which flags, the config file, a repository folder and the load API all edit."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.formats.discovery import find_models
from corkage.formats.locations import open_storage
from corkage.storage.fingerprints import ScanCache
from corkage.storage.interface import Storage, StorageError

log = logging.getLogger(__name__)

_GONE_AFTER_SECONDS = 1


class DesiredState:
    """Reads the config file and the repository folder, and merges all sources into one entry for each name."""

    def __init__(self, server: ServerSettings, entries: Sequence[ModelEntry] | None) -> None:
        self._config_path = server.config_path if entries is None else None
        self._server = server
        self._configured = {entry.settings.name: entry for entry in entries or ()}
        self._config_content: bytes | None = None
        self._serves_whole_repository = entries is None and not server.config_path
        # Beside a config, the repository only says what the load API may reach.
        in_use = self._serves_whole_repository or server.allow_model_control
        location = server.model_repository_path if in_use else None
        self._repository = open_storage(location, server.cache_dir) if location else None
        self._in_repository: dict[str, ModelEntry] = {}
        self._scan_cache: ScanCache[dict[str, ModelEntry]] = ScanCache()
        self._missing_since: dict[str, float] = {}
        self.from_subconfigs: dict[str, ModelEntry] = {}
        # The load API sets a name to true to load it, and to false to unload it.
        self.requested: dict[str, bool] = {}

    @property
    def known(self) -> dict[str, ModelEntry]:
        return self._in_repository | self.from_subconfigs | self._configured

    def entries(self) -> dict[str, ModelEntry]:
        known = self.known
        self.requested = {name: loaded for name, loaded in self.requested.items() if name in known}
        listed = self._configured.keys() | self.from_subconfigs
        return {
            name: entry
            for name, entry in known.items()
            if self.requested.get(name, self._serves_whole_repository or name in listed)
        }

    def read(self, *, force: bool) -> bool:
        """Blocks. Tells whether the config file has changed."""
        changed = self._read_config()
        self.read_repository(force=force)
        return changed

    def _read_config(self) -> bool:
        """Raises ConfigError and keeps what it had if the file is broken."""
        if not self._config_path:
            return False
        file = JsonFile(self._config_path)
        if file.content == self._config_content:
            return False
        config = read_config(file, self._server.hub_folder).require_valid()
        for warning in config.warnings:
            log.warning("%s", warning)
        self._configured = {name: entry.with_loading_of(self._server) for name, entry in config.entries.items()}
        self._config_content = file.content
        return True

    def read_repository(self, *, force: bool) -> None:
        """Blocks. Raises StorageError and keeps what it had if the folder cannot be read."""
        if not self._repository or not (force or self._serves_whole_repository):
            return
        search = partial(self._search, self._repository, force=force)
        found, now = self._scan_cache.repeat(None, search, force=force), time.monotonic()
        # A folder that is being replaced is missing for a moment.
        self._missing_since = {
            name: self._missing_since.get(name, now) for name in self._in_repository.keys() - found.keys()
        }
        spared = [
            name for name, since in self._missing_since.items() if not force and now - since < _GONE_AFTER_SECONDS
        ]
        self._in_repository = found | {name: self._in_repository[name] for name in spared}

    def _search(self, repository: Storage, *, force: bool) -> dict[str, ModelEntry]:
        location = str(self._server.model_repository_path).rstrip("/")
        root, file_name = repository.list_root(force=force)
        if file_name:
            raise StorageError(f"--model_repository_path takes a folder, and {location} is a file")
        found: dict[str, ModelEntry] = {}
        for name, path in find_models(root, self._in_repository):
            entry = self._in_repository.get(name)
            if entry and entry.settings.base_path == f"{location}/{path}":
                found.setdefault(name, entry)
            else:
                # A folder whose name no model may have is not a model.
                with suppress(ValueError):
                    settings = ModelSettings(name=name, base_path=f"{location}/{path}")
                    found.setdefault(name, ModelEntry(settings.with_loading_of(self._server)))
        return found


def is_unchanged(entry: ModelEntry | None, before: ModelEntry | None) -> bool:
    """A default that is spelt out counts as a change, since it wins over the model's config.pbtxt."""
    if entry is before or entry is None or before is None:
        return entry is before
    return entry == before and entry.settings.model_fields_set == before.settings.model_fields_set
