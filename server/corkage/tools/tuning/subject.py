"""What is being tuned, and how to load it with a candidate's settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from corkage.app import without_ports
from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.servables.interface import Models
from corkage.servables.loading import ModelLoadSpec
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
    # Python code, graphs and tasks have no model file that could be run on their requests.
    file: ModelLoadSpec | None


class TunedModel:
    """A model, a handler or a graph, with the settings that its owner has fixed.

    If the server has a config file, the entry is only a name in it, and just the server's flags are left to tune.
    """

    def __init__(self, entry: Candidate, server: ServerSettings) -> None:
        self.entry, self.server, self.settings = entry, server, ModelSettings.model_validate(entry)
        self._listed = read_config(JsonFile(server.config_path)).require_valid().entries if server.config_path else {}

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
                yield Loaded(replica, service.registry, self._file_of(replica))
            finally:
                replica.release()

    def _file_of(self, replica: Replica) -> ModelLoadSpec | None:
        spec = replica.spec
        return spec if isinstance(spec, ModelLoadSpec) and not spec.recipe and not self.server.config_path else None
