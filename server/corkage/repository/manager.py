"""Keeps what is served in step with what is wanted, by polling or when asked."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from functools import partial

from corkage.config.config_file import Entry
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, Forbidden, LoadError, NotFound
from corkage.repository.desired_state import Wanted
from corkage.repository.load_spec import Builder, OwnBuilder
from corkage.repository.loader import Loader, Needs
from corkage.repository.readings import take_readings
from corkage.repository.reconciler import Rollout
from corkage.repository.registry import Catalog, Instance, Listing
from corkage.repository.storage.locations import is_remote
from corkage.runtime.threads import off_loop
from corkage.telemetry.counters import Readings

log = logging.getLogger(__name__)

_LONGEST_SETTLE_SECONDS = 1.0
# How long a reply waits for old instances to finish, so that it can usually report them as gone.
_DRAIN_WAIT_SECONDS = 2.0


class Repository:
    def __init__(
        self, server: ServerSettings, entries: Sequence[Entry] | None = None, builder: Builder | None = None
    ) -> None:
        """Serves `entries`, or else what the server's settings name. Raises ConfigError or StorageError."""
        self.catalog = Catalog()
        self._server = server
        self._loader = Loader(server, builder or OwnBuilder(server, self.catalog.lease))
        self._wanted = Wanted(server, entries)
        self._rollouts: dict[str, Rollout] = {}
        self._kept_for_graphs: set[str] = set()
        self._reading = asyncio.Lock()
        self._tidying: set[asyncio.Task[None]] = set()
        self._polls: dict[str, asyncio.Task[bool]] = {}
        self._read_wanted(asked=True)
        self._assign_entries()

    async def start(self, *, with_trials: bool = False) -> None:
        """Returns once every model has been tried."""
        self._loader.tries_first = with_trials
        await self._converge(self._rollouts.values())
        self._loader.tries_first = True
        await self._loader.rest()

    async def poll_forever(self) -> None:
        interval = self._server.file_system_poll_wait_seconds
        reported = None
        while interval:
            await asyncio.sleep(interval)
            try:
                await self._refresh_wanted(asked=False)
                reported = None
            except CorkageError as error:
                # A broken file is read again each time, and an outage words each failure differently.
                if (fault := type(error) if isinstance(error, LoadError) else str(error)) != reported:
                    log.error("Keeping the current list of models: %s", error)
                reported = fault
            await self._poll(min(interval, _LONGEST_SETTLE_SECONDS))

    async def reload(self) -> bool:
        """Applies every change now, and tells whether there was one."""
        config_changed = await self._refresh_wanted(asked=True)
        return await self._converge(self._rollouts.values()) or config_changed

    async def set_loaded(self, name: str, *, loaded: bool) -> None:
        """The load API. The name is only looked up, and never becomes part of a path."""
        if not self._server.allow_model_control:
            raise Forbidden("Loading and unloading are off; start the server with --allow_model_control")
        if loaded:
            await self._refresh_wanted(asked=True)
        if name not in self._wanted.known:
            raise NotFound("Model with requested name is not found - neither the config nor the repository lists it")
        self._wanted.requested[name] = loaded
        self._assign_entries()
        if rollout := self._rollouts.get(name):
            await self._converge([rollout])
            if loaded and (failures := rollout.listing.failures()):
                raise LoadError(f"Cannot load {name!r} - {failures[-1]}")

    async def readings(self, name: str | None) -> Readings:
        return take_readings(self.catalog, name)

    def not_yet_sound(self) -> list[str]:
        """The wanted models that serve nothing, or that have a failure."""
        listings = self.catalog.listings.items()
        return [name for name, each in listings if each.wanted and (each.failures() or not each.instances)]

    async def loadable_names(self) -> list[str]:
        await off_loop(partial(self._wanted.read_repository, asked=True))
        return list(self._wanted.known)

    async def close(self) -> None:
        for task in self._polls.values():
            task.cancel()
        await self._loader.close()
        instances = [each for listing in self.catalog.listings.values() for each in listing.instances.values()]
        await asyncio.gather(*(instance.close() for instance in instances))

    async def provide(self, name: str, needs: Needs) -> None:
        """Adds a graph's subconfig to what is wanted, and waits until its models have been tried."""
        self._assign_entries()
        reachable = set(needs.models)
        while further := {m for each in reachable for m in self._models_of(each)} - reachable:
            reachable |= further
        if name in reachable:
            raise LoadError(f"{name!r} uses itself, by way of {', '.join(sorted(needs.models))}")
        # Another graph in the subconfig may itself wait for this one, so only what the nodes use is waited for.
        self.needs_changed()
        attempts = [self._rollouts[model].tried() for model in needs.models & self._rollouts.keys()]
        # Shielded, so that giving up on the graph does not abandon a model half loaded.
        await asyncio.shield(asyncio.gather(*attempts))

    def swapped(self, name: str) -> None:
        for rollout in self._rollouts.values():
            if rollout.needs:
                rollout.follow(name)

    def needs_changed(self) -> None:
        before, self._kept_for_graphs = self._kept_for_graphs, set()
        self._assign_entries()
        for name in (before | self._kept_for_graphs) & self._rollouts.keys():
            self._tidying.add(task := asyncio.create_task(self._tidy(self._rollouts[name])))
            task.add_done_callback(self._tidying.discard)

    async def _tidy(self, rollout: Rollout) -> None:
        """A graph's models are retired only once the graph has gone, and a reload waits for that too."""
        await rollout.tried()
        await rollout.drained(_DRAIN_WAIT_SECONDS)

    def _models_of(self, name: str) -> set[str]:
        rollout = self._rollouts.get(name)
        return {model for needs in rollout.needs.values() for model in needs.models} if rollout else set()

    def _read_wanted(self, *, asked: bool) -> bool:
        changed = self._wanted.read_config()
        self._wanted.read_repository(asked=asked)
        return changed

    async def _refresh_wanted(self, *, asked: bool) -> bool:
        async with self._reading:
            try:
                return await off_loop(partial(self._read_wanted, asked=asked))
            finally:
                self._assign_entries()

    def _held_by_outgoing_graphs(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Models that were removed along with the graph that uses them, which needs them to its last request."""
        models = {
            model
            for name, rollout in self._rollouts.items()
            for user, needs in rollout.needs.items()
            if isinstance(user, Instance) and user.recipe.entry != entries.get(name)
            for model in needs.models - entries.keys()
        }
        return {model: entry for model in models & self._rollouts.keys() if (entry := self._rollouts[model].entry)}

    def _assign_entries(self) -> None:
        # A graph's models stay for as long as any instance of it does. Its newest subconfig has the last word.
        needs = [needs for rollout in self._rollouts.values() for needs in rollout.needs.values()]
        self._wanted.from_subconfigs = {name: entry for each in needs for name, entry in each.subconfig.items()}
        entries = self._wanted.entries()
        held = self._held_by_outgoing_graphs(entries)
        self._kept_for_graphs |= held.keys() | self._wanted.from_subconfigs.keys()
        entries |= held
        for name in [name for name in entries if name not in self._rollouts]:
            listing = self.catalog.listings[name] = Listing(on_change=self.catalog.changed.set)
            self._rollouts[name] = Rollout(name, listing, self._loader, self, self._server.cache_dir)
        for name, rollout in self._rollouts.items():
            rollout.entry = entries.get(name)
            rollout.listing.set_wanted(name in entries)

    async def _converge(self, chosen: Iterable[Rollout]) -> bool:
        rollouts = list(chosen)
        # Shielded, so that a caller who leaves does not abandon a model half loaded.
        changes = await asyncio.shield(asyncio.gather(*(rollout.converge() for rollout in rollouts)))
        await asyncio.gather(*(rollout.drained(_DRAIN_WAIT_SECONDS) for rollout in rollouts))
        while self._tidying:
            await asyncio.wait(self._tidying)
        return any(changes)

    async def _poll(self, settle_seconds: float) -> None:
        """Each model goes on in a task of its own, so a long load or an outage delays no other."""
        idle = {name: rollout for name, rollout in self._rollouts.items() if name not in self._polls}
        # One hop to a thread covers every local model.
        local = {name: r for name, r in idle.items() if not (r.entry and is_remote(r.entry.settings.base_path))}
        surveys = await off_loop(lambda: {name: rollout.survey(rollout.entry) for name, rollout in local.items()})
        for name, rollout in idle.items():
            if name not in surveys or rollout.has_work(surveys[name]):
                self._polls[name] = asyncio.create_task(rollout.converge(settle_seconds=settle_seconds))
                self._polls[name].add_done_callback(partial(self._poll_ended, name))

    def _poll_ended(self, name: str, _: object) -> None:
        del self._polls[name]
