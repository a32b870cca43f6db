"""Keeps what is served in step with what is wanted, by polling or when asked."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from functools import partial

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, Forbidden, LoadError, NotFound
from corkage.repository.desired_state import DesiredState
from corkage.repository.load_spec import Builder, LocalBuilder
from corkage.repository.loader import GraphDependencies, Loader
from corkage.repository.readings import take_snapshot
from corkage.repository.reconciler import ModelReconciler
from corkage.repository.registry import LoadedVersion, ModelRecord, ModelRegistry
from corkage.repository.storage.locations import is_remote
from corkage.runtime.threads import run_blocking
from corkage.telemetry.counters import MetricsSnapshot

log = logging.getLogger(__name__)

_LONGEST_SETTLE_SECONDS = 1.0
# How long a reply waits for old instances to finish, so that it can usually report them as gone.
_DRAIN_WAIT_SECONDS = 2.0


class Repository:
    def __init__(
        self, server: ServerSettings, entries: Sequence[ModelEntry] | None = None, builder: Builder | None = None
    ) -> None:
        """Serves `entries`, or else what the server's settings name. Raises ConfigError or StorageError."""
        self.registry = ModelRegistry()
        self._server = server
        self._loader = Loader(server, builder or LocalBuilder(server, self.registry.lease))
        self._desired = DesiredState(server, entries)
        self._reconcilers: dict[str, ModelReconciler] = {}
        self._kept_for_graphs: set[str] = set()
        self._reading = asyncio.Lock()
        self._tidying: set[asyncio.Task[None]] = set()
        self._polls: dict[str, asyncio.Task[bool]] = {}
        self._read_wanted(force=True)
        self._assign_entries()

    async def start(self, *, with_probes: bool = False) -> None:
        """Returns once every model has been tried."""
        self._loader.probe_before_load = with_probes
        await self._reconcile(self._reconcilers.values())
        self._loader.probe_before_load = True
        await self._loader.rest()

    async def poll_forever(self) -> None:
        interval = self._server.file_system_poll_wait_seconds
        reported = None
        while interval:
            await asyncio.sleep(interval)
            try:
                await self._refresh_wanted(force=False)
                reported = None
            except CorkageError as error:
                # A broken file is read again each time, and an outage words each failure differently.
                if (problem := type(error) if isinstance(error, LoadError) else str(error)) != reported:
                    log.error("Keeping the current list of models: %s", error)
                reported = problem
            await self._poll(min(interval, _LONGEST_SETTLE_SECONDS))

    async def reload(self) -> bool:
        """Applies every change now, and tells whether there was one."""
        config_changed = await self._refresh_wanted(force=True)
        return await self._reconcile(self._reconcilers.values()) or config_changed

    async def set_loaded(self, name: str, *, loaded: bool) -> None:
        """The load API. The name is only looked up, and never becomes part of a path."""
        if not self._server.allow_model_control:
            raise Forbidden("Loading and unloading are off; start the server with --allow_model_control")
        if loaded:
            await self._refresh_wanted(force=True)
        if name not in self._desired.known:
            raise NotFound("Model with requested name is not found - neither the config nor the repository lists it")
        self._desired.requested[name] = loaded
        self._assign_entries()
        if reconciler := self._reconcilers.get(name):
            await self._reconcile([reconciler])
            if loaded and (failures := reconciler.record.failures()):
                raise LoadError(f"Cannot load {name!r} - {failures[-1]}")

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        return take_snapshot(self.registry, name)

    def unhealthy_models(self) -> list[str]:
        """The wanted models that serve nothing, or that have a failure."""
        records = self.registry.records.items()
        return [name for name, each in records if each.wanted and (each.failures() or not each.instances)]

    async def loadable_names(self) -> list[str]:
        await run_blocking(partial(self._desired.read_repository, force=True))
        return list(self._desired.known)

    async def close(self) -> None:
        for task in self._polls.values():
            task.cancel()
        await self._loader.close()
        instances = [each for record in self.registry.records.values() for each in record.instances.values()]
        await asyncio.gather(*(instance.close() for instance in instances))

    async def provide(self, name: str, needs: GraphDependencies) -> None:
        """Adds a graph's subconfig to what is wanted, and waits until its models have been tried."""
        self._assign_entries()
        reachable = set(needs.models)
        while further := {m for each in reachable for m in self._models_of(each)} - reachable:
            reachable |= further
        if name in reachable:
            raise LoadError(f"{name!r} uses itself, by way of {', '.join(sorted(needs.models))}")
        # Another graph in the subconfig may itself wait for this one, so only what the nodes use is waited for.
        self.needs_changed()
        attempts = [self._reconcilers[model].tried() for model in needs.models & self._reconcilers.keys()]
        # Shielded, so that giving up on the graph does not abandon a model half loaded.
        await asyncio.shield(asyncio.gather(*attempts))

    def swapped(self, name: str) -> None:
        for reconciler in self._reconcilers.values():
            if reconciler.needs:
                reconciler.follow(name)

    def needs_changed(self) -> None:
        before, self._kept_for_graphs = self._kept_for_graphs, set()
        self._assign_entries()
        for name in (before | self._kept_for_graphs) & self._reconcilers.keys():
            self._tidying.add(task := asyncio.create_task(self._tidy(self._reconcilers[name])))
            task.add_done_callback(self._tidying.discard)

    async def _tidy(self, reconciler: ModelReconciler) -> None:
        """A graph's models are retired only once the graph has gone, and a reload waits for that too."""
        await reconciler.tried()
        await reconciler.drained(_DRAIN_WAIT_SECONDS)

    def _models_of(self, name: str) -> set[str]:
        reconciler = self._reconcilers.get(name)
        return {model for needs in reconciler.needs.values() for model in needs.models} if reconciler else set()

    def _read_wanted(self, *, force: bool) -> bool:
        changed = self._desired.read_config()
        self._desired.read_repository(force=force)
        return changed

    async def _refresh_wanted(self, *, force: bool) -> bool:
        async with self._reading:
            try:
                return await run_blocking(partial(self._read_wanted, force=force))
            finally:
                self._assign_entries()

    def _held_by_outgoing_graphs(self, entries: dict[str, ModelEntry]) -> dict[str, ModelEntry]:
        """Models that were removed along with the graph that uses them, which needs them to its last request."""
        models = {
            model
            for name, reconciler in self._reconcilers.items()
            for user, needs in reconciler.needs.items()
            if isinstance(user, LoadedVersion) and user.spec.entry != entries.get(name)
            for model in needs.models - entries.keys()
        }
        return {
            model: entry for model in models & self._reconcilers.keys() if (entry := self._reconcilers[model].entry)
        }

    def _assign_entries(self) -> None:
        # A graph's models stay for as long as any instance of it does. Its newest subconfig has the last word.
        needs = [needs for reconciler in self._reconcilers.values() for needs in reconciler.needs.values()]
        self._desired.from_subconfigs = {name: entry for each in needs for name, entry in each.subconfig.items()}
        entries = self._desired.entries()
        held = self._held_by_outgoing_graphs(entries)
        self._kept_for_graphs |= held.keys() | self._desired.from_subconfigs.keys()
        entries |= held
        for name in [name for name in entries if name not in self._reconcilers]:
            record = self.registry.records[name] = ModelRecord(on_change=self.registry.changed.set)
            self._reconcilers[name] = ModelReconciler(name, record, self._loader, self, self._server.cache_dir)
        for name, reconciler in self._reconcilers.items():
            reconciler.entry = entries.get(name)
            reconciler.record.set_wanted(name in entries)

    async def _reconcile(self, chosen: Iterable[ModelReconciler]) -> bool:
        reconcilers = list(chosen)
        # Shielded, so that a caller who leaves does not abandon a model half loaded.
        changes = await asyncio.shield(asyncio.gather(*(reconciler.reconcile() for reconciler in reconcilers)))
        await asyncio.gather(*(reconciler.drained(_DRAIN_WAIT_SECONDS) for reconciler in reconcilers))
        while self._tidying:
            await asyncio.wait(self._tidying)
        return any(changes)

    async def _poll(self, settle_seconds: float) -> None:
        """Each model goes on in a task of its own, so a long load or an outage delays no other."""
        idle = {name: reconciler for name, reconciler in self._reconcilers.items() if name not in self._polls}
        # One hop to a thread covers every local model.
        local = {name: r for name, r in idle.items() if not (r.entry and is_remote(r.entry.settings.base_path))}
        scans = await run_blocking(
            lambda: {name: reconciler.scan(reconciler.entry) for name, reconciler in local.items()}
        )
        for name, reconciler in idle.items():
            if name not in scans or reconciler.has_work(scans[name]):
                self._polls[name] = asyncio.create_task(reconciler.reconcile(settle_seconds=settle_seconds))
                self._polls[name].add_done_callback(partial(self._poll_ended, name))

    def _poll_ended(self, name: str, _: object) -> None:
        del self._polls[name]
