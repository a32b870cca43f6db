"""What is being tuned, and how to load it with a candidate's settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from corkage.app import without_ports
from corkage.config.config_file import ModelEntry, read_config
from corkage.config.fields import decoded
from corkage.config.hub_settings import PULL_SETTINGS
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.routing_settings import LOADING_SETTINGS
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError, UsageError, suggestion
from corkage.formats.discovery import ModelScan
from corkage.lifecycle.scanner import Scanner
from corkage.servables.interface import Models
from corkage.servables.loading import ModelLoadSpec
from corkage.serving.replica import Replica

# A candidate holds the keys of a config entry that one trial sets.
Candidate = dict[str, Any]


def merged(entry: Candidate, candidate: Candidate) -> Candidate:
    # A config file may have them as a string.
    own: Any = decoded(entry.get("plugin_config") or {})
    properties = own | candidate.get("plugin_config", {})
    return entry | candidate | ({"plugin_config": properties} if properties else {})


def listed_entry(config: Path, name: str, hub_folder: str) -> tuple[Candidate, Candidate] | None:
    """A model's or a task's entry as the file has it, and with its paths made absolute. Code gives None."""
    listed = read_config(file := JsonFile(config), hub_folder).require_valid()
    if not (entry := listed.entries.get(name)):
        raise UsageError(f"{config} does not list {name!r}{suggestion(name, listed.entries)}")
    if entry.error:
        raise ConfigError(entry.error)
    if entry.settings.source_model and not Path(entry.settings.base_path).is_dir():
        raise UsageError(f"{name!r} has not been fetched into {entry.settings.base_path}; run corkage check first")
    found = Scanner(None).scan(entry)
    if not isinstance(found, ModelScan) or any(each.runs_in_python for each in found.sources.values()):
        return None
    written: Candidate = reduce(getitem, listed.locations[name], file.parse())
    samples = {"verify_inputs": list(entry.settings.verify_inputs)} if entry.settings.verify_inputs else {}
    keys = ModelSettings.model_fields.keys() - PULL_SETTINGS
    stated = {key: value for key, value in written.items() if value is not None and key in keys}
    return written, stated | {"base_path": entry.settings.base_path} | samples


class Loaded(NamedTuple):
    replica: Replica
    # A graph calls these.
    models: Models
    # Python code, graphs and tasks have no model file that could be run on their requests.
    file: ModelLoadSpec | None


class TunedModel:
    """A model, a handler or a graph, with the settings that its owner has fixed.

    If the server has a config file, the entry is only the name of code in it, which may call the file's models. Just
    the server's flags are then left to tune.
    """

    def __init__(self, entry: Candidate, server: ServerSettings) -> None:
        self.entry, self.server, self.settings = entry, server, ModelSettings.model_validate(entry)
        path = server.config_path
        self._listed = read_config(JsonFile(path), server.hub_folder).require_valid().entries if path else {}

    def entry_for(self, candidate: Candidate) -> Candidate:
        """A trial loads the model at once, whenever it would be loaded in service."""
        return {key: value for key, value in merged(self.entry, candidate).items() if key not in LOADING_SETTINGS}

    @asynccontextmanager
    async def loaded(self, candidate: Candidate) -> AsyncIterator[Loaded]:
        """Loads it in this process, in the way that a server would. Raises CorkageError."""
        settings = ModelSettings.model_validate(self.entry_for(candidate))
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
