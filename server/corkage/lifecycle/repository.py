"""Keeps what is served in step with the desired state, by polling or when a client asks."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, LoadError, NotAllowed, NotKnown
from corkage.lifecycle import dependencies
from corkage.lifecycle.climber import Climber
from corkage.lifecycle.dependencies import GraphDependencies
from corkage.lifecycle.desired_state import DesiredState, is_unchanged
from corkage.lifecycle.loader import Loader
from corkage.lifecycle.reconciler import ModelReconciler
from corkage.lifecycle.residency import Residency
from corkage.lifecycle.spot_checker import SpotChecker
from corkage.runtime.threads import run_blocking
from corkage.serving.load_spec import Placement
from corkage.serving.records import ModelRecord
from corkage.storage.interface import is_remote

log = logging.getLogger(__name__)

_LONGEST_SETTLE_SECONDS = 1.0
_PAUSE_AFTER_FAILURE_SECONDS = 10


class RepositoryState(NamedTuple):
    """What the repository knows that belongs to no model's record."""

    # This tells one start of a server from every other, whose counts do not compare with this one's.
    run_id: str
    # These are all the names that the config or the repository folder lists, loaded or not.
    known_names: list[str]
    # This is why the last attempt to read that list failed, which left the earlier list in force.
    read_error: str | None


class Repository:
    """Gives each name's reconciler its entry, and publishes the records that come back to the placement.

    Whatever spans several names, as a graph and its models do, is decided here with the functions of `dependencies`.
    """

    def __init__(self, server: ServerSettings, entries: Sequence[ModelEntry] | None, placement: Placement) -> None:
        """Serves `entries`, or else what the server's settings name. Raises ConfigError or StorageError."""
        self.records: dict[str, ModelRecord] = {}
        self._server, self._placement = server, placement
        self._loader, self._desired = Loader(server, placement), DesiredState(server, entries)
        self._reconcilers: dict[str, ModelReconciler] = {}
        self._graphs: dict[str, list[GraphDependencies]] = {}
        # A graph brings, holds or awaits these models, so changes to them are applied without waiting for a poll.
        self._tied_to_graphs: set[str] = set()
        self._follow_ups: set[asyncio.Task[None]] = set()
        self._reading, self._run_id = asyncio.Lock(), uuid.uuid4().hex
        self._read_error: str | None = None
        self._settle_seconds = min(server.file_system_poll_wait_seconds, _LONGEST_SETTLE_SECONDS)
        self.residency = Residency(self._reconcilers, placement, server.max_loaded_models, self._settle_seconds)
        self.climber = Climber(server, self._loader, self._reconcilers, self._settle_seconds)
        self._spot_checker = SpotChecker(server, self._loader, self._reconcilers, placement, self._settle_seconds)
        self._desired.read(force=True)
        self._assign_entries()

    async def start(self, *, probe_first: bool = False) -> None:
        """Returns once every model has been tried."""
        self._loader.probe_before_load = probe_first
        await self._apply_now(self._reconcilers.values())
        await self._loader.end_start()
        if self._server.max_loaded_models and self._reconcilers and not self.residency.has_on_demand_models:
            log.warning('--max_loaded_models limits only models with "load": "on_demand", and none has that')

    async def run_forever(self) -> None:
        """All that goes on beside the requests, once the models have been started."""
        spots = self._spot_checker
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll_forever())
            tasks.create_task(self.residency.free_unused_forever())
            for checks in (self.climber.climb_forever, spots.collect_forever, spots.check_forever):
                tasks.create_task(_despite_failures(checks))

    async def _poll_forever(self) -> None:
        interval, reported = self._server.file_system_poll_wait_seconds, None
        while interval:
            await asyncio.sleep(interval)
            try:
                await self._read_desired_state(force=False)
                reported = None
            except Exception as error:  # Whatever a file holds, the server goes on with what it has.
                # A broken file fails at each poll, and an outage words each failure differently. Both are logged once.
                if (problem := type(error) if isinstance(error, LoadError) else str(error)) != reported:
                    is_expected = isinstance(error, CorkageError)
                    log.error("Keeping the current list of models: %s", error, exc_info=not is_expected)
                reported = problem
            await self._poll()

    async def reload(self) -> bool:
        """Applies every change now, and tells whether there was one."""
        before = self._revision()
        config_changed = await self._read_desired_state(force=True)
        await self._apply_now(self._reconcilers.values())
        return config_changed or self._revision() != before

    async def set_loaded(self, name: str, loaded: bool) -> None:
        """The load API. The name is only looked up, and never becomes part of a path."""
        if not self._server.allow_model_control:
            raise NotAllowed("Loading and unloading are off; start the server with --allow_model_control")
        if loaded:
            await self._read_desired_state(force=True)
        if name not in self._desired.known:
            raise NotKnown("Model with requested name is not found - neither the config nor the repository lists it")
        self._desired.requested[name] = loaded
        self._assign_entries()
        if reconciler := self._reconcilers.get(name):
            await self._apply_now([reconciler])
            if loaded and self.records[name].is_asleep:
                await self.residency.wake(name)
            if loaded and (failures := self.records[name].failures()):
                raise LoadError(f"Cannot load {name!r} - {failures[-1]}")

    async def loadable_names(self) -> list[str]:
        await run_blocking(partial(self._desired.read_repository, force=True))
        return list(self._desired.known)

    def state(self) -> RepositoryState:
        return RepositoryState(self._run_id, list(self._desired.known), self._read_error)

    def unhealthy_models(self) -> list[str]:
        """The desired models that serve nothing, or that have a failure."""
        records = self.records.items()
        return [name for name, each in records if each.is_desired and (each.failures() or not each.offered)]

    async def close(self) -> None:
        await self.residency.close()
        await asyncio.gather(*(reconciler.close() for reconciler in self._reconcilers.values()))
        await self._loader.close()

    def _revision(self) -> int:
        return sum(reconciler.applier.revision for reconciler in self._reconcilers.values())

    async def _read_desired_state(self, *, force: bool) -> bool:
        async with self._reading:
            try:
                has_changed = await run_blocking(partial(self._desired.read, force=force))
            except Exception as error:
                self._read_error = str(error)
                raise
            finally:
                self._assign_entries()
            self._read_error = None
            return has_changed

    async def _apply_now(self, chosen: Iterable[ModelReconciler]) -> None:
        """The work goes on in the reconcilers' own tasks, so a caller who leaves abandons nothing."""
        reconcilers = list(chosen)
        for reconciler in reconcilers:
            reconciler.request(force=True)
        await asyncio.gather(*(reconciler.finished() for reconciler in reconcilers))
        while self._follow_ups:
            await asyncio.wait(self._follow_ups)

    async def _poll(self) -> None:
        idle = [each for each in self._reconcilers.values() if not each.is_running]
        # One hop to a thread scans every local model. A remote one is scanned in its own task, since it may hang.
        local = [each for each in idle if not (each.entry and is_remote(each.entry.settings.base_path))]
        scans = await run_blocking(lambda: {each: each.scanner.scan(each.entry) for each in local})
        for reconciler in idle:
            if not reconciler.is_running and (reconciler not in scans or reconciler.has_work(scans[reconciler])):
                reconciler.is_changing = reconciler in scans
                reconciler.request(settle_seconds=self._settle_seconds)

    def _assign_entries(self) -> None:
        self._desired.from_subconfigs = dependencies.subconfig_entries(self._graphs, self._desired.known)
        entries = self._desired.entries()
        held = dependencies.held_models(self._graphs, entries)
        for name in [name for name in entries if name not in self._reconcilers]:
            self._reconcilers[name] = ModelReconciler(name, self._loader, self._server, self.records, self._on_change)
        for name, reconciler in self._reconcilers.items():
            if name not in held and not is_unchanged(entries.get(name), reconciler.entry):
                reconciler.assign(entries.get(name))
                self._publish(name)
            elif name in self.records and self.records[name].was_unloaded != self._was_unloaded(name):
                self._publish(name)

        awaited = {model for name in self._graphs for model in self._reconcilers[name].applier.awaited_models}
        before, self._tied_to_graphs = self._tied_to_graphs, {*held, *awaited, *self._desired.from_subconfigs}
        for name in (before | self._tied_to_graphs) & self._reconcilers.keys():
            if self._reconcilers[name].has_new_entry:
                self._reconcilers[name].request()
                self._follow_ups.add(task := asyncio.create_task(self._reconcilers[name].finished()))
                task.add_done_callback(self._follow_ups.discard)

    def _on_change(self, name: str) -> None:
        if (graphs := self._reconcilers[name].applier.graph_dependencies()) or name in self._graphs:
            # They keep the config's order, which decides between two subconfigs that name the same model.
            known = self._graphs | {name: graphs}
            self._graphs = {other: known[other] for other in self._reconcilers if known.get(other)}
            self._assign_entries()
        self._publish(name)
        for graph in self._graphs:
            self._release_if_ready(graph)

    def _release_if_ready(self, graph: str) -> None:
        """A graph waits to be loaded until each of its models has been tried, or nothing can bring it any more."""
        if models := (applier := self._reconcilers[graph].applier).awaited_models:
            if graph in dependencies.reachable_models(self._graphs, models):
                applier.stop_waiting(LoadError(f"{graph!r} uses itself, by way of {', '.join(sorted(models))}"))
            elif not any(map(self._may_yet_change, models)):
                applier.stop_waiting(None)

    def _may_yet_change(self, model: str) -> bool:
        reconciler = self._reconcilers.get(model)
        if reconciler and (reconciler.entry or reconciler.is_changing):
            return reconciler.is_changing
        return any(other.may_bring_models for other in self._reconcilers.values())

    def _was_unloaded(self, name: str) -> bool:
        return self._desired.requested.get(name) is False

    def _publish(self, name: str) -> None:
        before, record = self.records.get(name, ModelRecord()), self._reconcilers[name].table.record()
        record = dependencies.with_graph_ports(replace(record, was_unloaded=self._was_unloaded(name)), self.records)
        if record == self.records.get(name):
            return
        self.records[name] = record
        self._placement.publish({name: record})
        for version, loaded in record.versions.items():
            earlier = before.versions.get(version)
            if loaded.error and not (earlier and earlier.error):
                log.error("%r cannot serve: %s", name, loaded.error)
            if loaded.routing_warning and not (earlier and earlier.routing_warning == loaded.routing_warning):
                log.warning("%r version %d: %s", name, version, loaded.routing_warning)
        if _as_graphs_see_it(record) != _as_graphs_see_it(before):
            for graph, versions in self._graphs.items():
                if graph != name and any(name in each.models for each in versions):
                    self._reconcilers[graph].table.retry_soon()
                    self._publish(graph)


async def _despite_failures(checks: Callable[[], Awaitable[None]]) -> None:
    """Whatever goes wrong in a check, the models go on serving."""
    while True:
        try:
            await checks()
        except Exception:
            log.exception("A check of the models failed unexpectedly")
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)


def _as_graphs_see_it(record: ModelRecord) -> list[object]:
    known = [
        (each.id, bool(each.error), each.undescribed_models, *each.info.inputs, *each.info.outputs)
        for each in record.versions.values()
    ]
    return [*known, record.undescribed, record.routes.default, record.routes.labels, record.is_asleep]
