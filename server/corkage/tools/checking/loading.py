"""Loads what `corkage check` looks at, and the versions that it would take over from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from corkage.app import without_ports
from corkage.config.config_file import ModelEntry
from corkage.config.routing_settings import Routing
from corkage.config.server_settings import ServerSettings
from corkage.config.version_policy import VersionPolicy
from corkage.errors import CorkageError
from corkage.formats.discovery import ModelScan
from corkage.lifecycle.port_changes import interface_change
from corkage.lifecycle.scanner import Scanner
from corkage.serving.records import Records
from corkage.tools.checking.subject import CheckedModels


async def load_each(server: ServerSettings, subject: CheckedModels) -> Records:
    entries = [entry.with_loading_of(server) for entry in subject.config.entries.values() if not entry.error]
    return await _records(server, subject, entries, [])


async def interface_changes(server: ServerSettings, subject: CheckedModels, records: Records) -> list[tuple[str, str]]:
    """Names each model whose default version has other ports than the version before it in its folder."""
    earlier = {name: version for name in records if (version := _version_before(server, subject, name, records))}
    unloaded = [name for name, version in earlier.items() if version not in records[name].versions]
    entries = [_asleep(entry, earlier.get(name)) for name, entry in subject.config.entries.items() if not entry.error]
    older = await _records(server, subject, entries, unloaded) if unloaded else {}
    changes = []
    for name, version in earlier.items():
        # An earlier version that no longer loads has no callers to surprise.
        old, new = (older if name in unloaded else records)[name].versions.get(version), records[name].default
        if old and new and (change := interface_change(version, old.info, new.info)):
            changes.append((name, f"version {new.version}: {change}"))
    return changes


async def _records(
    server: ServerSettings, subject: CheckedModels, entries: Sequence[ModelEntry], only: Sequence[str]
) -> Records:
    """Those that load on demand are loaded one after the other, since together they may not fit in memory."""
    changes = {"config_path": subject.file.path if subject.file else None, "max_loaded_models": 1}
    async with without_ports(server.model_copy(update=changes), entries, probe_first=True) as service:
        records, tried = service.registry.records, set[str]()
        # Reading a graph may bring the models of its subconfig.
        while names := [name for name in only or records if name not in tried]:
            for name in names:
                tried.add(name)
                for version in sorted(records[name].undescribed):
                    with suppress(CorkageError):
                        await service.registry.describe(name, str(version))
        return dict(records)


def _version_before(server: ServerSettings, subject: CheckedModels, name: str, records: Records) -> int | None:
    """Versions that have weights are compared with each other anyway."""
    entry, routes = subject.config.entries.get(name), records[name].routes
    if not entry or not routes.default or routes.weights:
        return None
    found = Scanner(server.cache_dir).scan(entry)
    versions = found.sources if isinstance(found, ModelScan) else ()
    return max((each for each in versions if each < routes.default and each != routes.shadow), default=None)


def _asleep(entry: ModelEntry, version: int | None) -> ModelEntry:
    """Only the ports are wanted, of that version if one is given. A graph's depend on those of its models."""
    changes: dict[str, object] = {"load": "on_demand", "verify": "off", "accuracy": None}
    if version:
        policy = VersionPolicy.model_validate({"specific": {"versions": [version]}})
        changes |= {"model_version_policy": policy, "version_labels": {}, "routing": Routing()}
    return replace(entry, settings=entry.settings.model_copy(update=changes))
