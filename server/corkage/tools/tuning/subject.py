"""What is being tuned, and how to load it with a candidate's settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from corkage.app import without_ports
from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.onnx.model_info import OnnxModelInfo, read_onnx_info
from corkage.errors import LoadError
from corkage.formats.discovery import find_versions
from corkage.formats.format import NamedFiles
from corkage.formats.locations import open_storage
from corkage.lifecycle.task_loading import serves_task
from corkage.servables.interface import Models
from corkage.serving.replica import Replica

# A candidate holds the keys of a config entry that one trial sets.
Candidate = dict[str, Any]


def merged(entry: Candidate, candidate: Candidate) -> Candidate:
    properties = entry.get("plugin_config", {}) | candidate.get("plugin_config", {})
    return entry | candidate | ({"plugin_config": properties} if properties else {})


class Loaded(NamedTuple):
    replica: Replica
    # A graph calls these.
    models: Models


class TunedModel:
    """A model, a handler or a graph, with the settings that its owner has fixed.

    If the server has a config file, the entry is only a name in it, and just the server's flags are left to tune.
    """

    def __init__(self, entry: Candidate, server: ServerSettings) -> None:
        self.entry, self.server, self.settings = entry, server, ModelSettings.model_validate(entry)
        self.onnx_info: OnnxModelInfo | None = None
        self._listed = read_config(JsonFile(server.config_path)).require_valid().entries if server.config_path else {}
        self.is_task = False
        # Python code, graphs and tasks have no model file that could be run on their requests.
        self.model_file = None if server.config_path else self._fetch({})

    @asynccontextmanager
    async def loaded(self, candidate: Candidate) -> AsyncIterator[Loaded]:
        """Loads it in this process, in the way that a server would. Raises CorkageError."""
        settings = ModelSettings.model_validate(merged(self.entry, candidate))
        entries = [*self._listed.values()] if self.server.config_path else [ModelEntry(settings)]
        async with without_ports(self.server.model_copy(update={"workers": 1}), entries) as service:
            if (record := service.registry.records.get(settings.name)) and record.failures():
                raise record.failures()[0]
            replica = await service.registry.acquire(settings.name)
            try:
                yield Loaded(replica, service.registry)
            finally:
                replica.release()

    def _fetch(self, named: NamedFiles) -> Path | None:
        storage = open_storage(self.settings.base_path, self.server.cache_dir)
        found = find_versions(storage, ModelEntry(self.settings), named, force=True)
        if found.error or not found.entry:
            raise LoadError(str(found.error))
        source = found.sources[max(found.entry.settings.model_version_policy.select(found.sources))]
        if source.error:
            raise LoadError(source.error)
        if source.runs_code:
            return None
        self.is_task = serves_task(source.task, path := storage.fetch(source))
        if self.is_task:
            return None
        self.onnx_info = read_onnx_info(path) if path.suffix.lower() == ".onnx" else None
        if self.onnx_info and self.onnx_info.external_files and not named:
            return self._fetch({source.main: self.onnx_info.external_files})
        return path
