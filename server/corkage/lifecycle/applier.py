"""Carries out the steps of one model's plan: load beside the old version, swap, and free the old one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.errors import LoadError
from corkage.formats.discovery import ModelScan
from corkage.formats.partial_replacement import Accepted, refuse_partial_replacement
from corkage.lifecycle.dependencies import GraphDependencies, with_typed_ports
from corkage.lifecycle.last_good import LastGoodVersions
from corkage.lifecycle.loader import Attempt, Fetched, Loader
from corkage.lifecycle.plan import Free, Load, Restore, Retire
from corkage.lifecycle.scanner import Scanner
from corkage.lifecycle.version_table import Served, VersionTable
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import Graph
from corkage.serving.records import LoadedVersion, Records, State

log = logging.getLogger(__name__)

_STILL_DESIRED_SECONDS = 2


class Applier:
    """It decides nothing. It calls `changed` whenever its table or its dependencies have changed."""

    def __init__(
        self, name: str, loader: Loader, server: ServerSettings, records: Records, changed: Callable[[], None]
    ) -> None:
        self.name, self._loader, self._records, self.changed = name, loader, records, changed
        self.scanner, self.table = Scanner(server.cache_dir), VersionTable(name)
        self.last_good = LastGoodVersions(name, self.scanner, server.cache_folder)
        self._accepted: dict[int, Accepted] = {}
        # This counts the changes to what clients are offered, which waking and sleeping are not.
        self.revision = 0
        self.draining: dict[asyncio.Task[None], Served] = {}
        # These belong to the graphs that are being loaded or have failed to load.
        self._attempted: dict[int, GraphDependencies] = {}
        self._waiting: tuple[frozenset[str], asyncio.Future[None]] | None = None
        self.has_read_subconfig = False

    def graph_dependencies(self) -> list[GraphDependencies]:
        loaded = [each.dependencies for each in (*self.draining.values(), *self.table.served.values())]
        return [*filter(None, loaded), *self._attempted.values()]

    @property
    def awaited_models(self) -> frozenset[str]:
        """The models that a graph is waiting for. `stop_waiting` lets it load, or makes it fail."""
        return self._waiting[0] if self._waiting and not self._waiting[1].done() else frozenset()

    def stop_waiting(self, error: LoadError | None) -> None:
        assert self._waiting
        if error:
            self._waiting[1].set_exception(error)
        else:
            self._waiting[1].set_result(None)

    def free(self, step: Free) -> None:
        self._swap(step.version, self.table.served[step.version].asleep() if step.stays_offered else None)
        if not step.stays_offered:
            self.table.states[step.version] = State.LOADING

    def retire(self, step: Retire) -> None:
        self._swap(step.version, None)
        log.info("Retired %r version %d", self.name, step.version)

    async def load(self, step: Load, entry: ModelEntry | None, is_replaced: Callable[[], bool], *, force: bool) -> bool:
        """Gives False if it has been given up, because the scan of `entry` that it was planned from is out of date."""
        version, spec, table, started = step.version, step.spec, self.table, time.monotonic()
        if version not in table.served:
            table.states[version] = State.LOADING
        self.changed()
        if spec.source.changed_data and version not in table.failures:
            log.info("Starting %r again, since %r has changed", self.name, spec.source.changed_data[0][0])
        before = table.served.get(version)
        is_same = bool(before and spec.same_as(before.spec))
        is_proven = bool(is_same and before and before.loaded and not before.superseded_as)
        try:
            if not force and (accepted := self._accepted.get(version)):
                refuse_partial_replacement(accepted, spec.source, self.scanner.weight_files.get(spec.source.main, ()))
            attempt = self._attempt(step, entry, is_proven)
            may_hang = self._loader.is_serving and spec.source.runs_in_python
            served = await (self._while_desired(step, entry, is_replaced, attempt) if may_hang else attempt)
        except LoadError as error:
            good = self.last_good.by_version.get(version)
            table.fail(version, spec, error.detached(), good.served if good else None)
            self.changed()
            return True
        if not served:
            return False
        loaded = served.loaded
        table.failures.pop(version, None)
        self._accepted[version] = Accepted(spec.source, has_loaded=bool(loaded))
        self._attempted.pop(version, None)
        dependencies = served.dependencies._replace(loaded_from=spec.entry) if served.dependencies else None
        if loaded and is_proven and before and before.loaded:
            loaded = loaded._replace(earlier_id=before.loaded.first_id)
        table.events["loads"] += bool(loaded)
        if not is_same:
            self.revision += 1
            table.spot_checks.pop(version, None)
        spec = spec._replace(source=spec.source._replace(changed_data=()))
        self._swap(version, Served(spec, loaded, dependencies))
        if loaded:
            self._loader.log.loaded(loaded, time.monotonic() - started, is_again=is_proven)
        else:
            log.info("Offering %r version %d, which loads when it is called", self.name, version)
        return True

    async def restore(self, step: Restore) -> None:
        """The failure of the version's present files stays on record."""
        version, table, started = step.version, self.table, time.monotonic()
        spec = (good := self.last_good.by_version[version]).served.spec
        self._accepted[version] = Accepted(spec.source, has_loaded=True)
        self._swap(version, good.served)
        if not step.in_memory:
            return
        try:
            attempt, graph = await run_blocking(good.attempt)
            loaded = await self._build(attempt, await self._loader.fetch(attempt), graph, good.served.dependencies)
        except LoadError as error:
            await self.last_good.forget(version)
            if version in table.failures:
                log.error("Cannot load the last good files of %r version %d either: %s", self.name, version, error)
                table.remove(version, State.LOADING)
            else:
                table.fail(version, spec, error.detached(), None)
            self.changed()
            return
        assert good.served.loaded
        loaded = loaded._replace(earlier_id=good.served.loaded.first_id)
        if good.data_files:
            self._loader.data_files[loaded.id].watch_instead(good.data_files)
        table.events["loads"] += 1
        self.last_good.note_restored(loaded)
        self._swap(version, good.served._replace(loaded=loaded))
        seconds = time.monotonic() - started
        log.info("Loaded %r version %d as it last served (%.1f s)", self.name, version, seconds)

    def forget_attempt(self, version: int) -> None:
        self.table.failures.pop(version, None)
        self._attempted.pop(version, None)
        if version not in self.table.served:
            self.table.states[version] = State.END
        self.changed()

    async def forget_retired_versions(self, *, is_awake: bool) -> None:
        """A sleeping model retires a version for a successor that it has not tried, and may yet need the old one."""
        in_use = {*self.table.served, *self.table.failures}
        self._accepted = {version: files for version, files in self._accepted.items() if version in in_use}
        if is_awake or not in_use:
            for version in self.last_good.by_version.keys() - self.table.served.keys():
                await self.last_good.forget(version)

    async def close(self) -> None:
        for task in (tasks := list(self.draining)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.last_good.close()

    async def _attempt(self, step: Load, entry: ModelEntry | None, is_proven: bool) -> Served | None:
        """Gives None if the scan has missed some of the version's files."""
        version, spec, scanner = step.version, step.spec, self.scanner
        fetch = partial(scanner.storage(spec.entry).fetch, spec.source)
        attempt = Attempt(fetch, version, spec, scanner.data_files.get(version), is_proven)
        graph, dependencies = await self._loader.read_graph(attempt)
        self.has_read_subconfig = True
        if dependencies:
            self._attempted[version] = dependencies
        else:
            self._attempted.pop(version, None)
        if not step.in_memory:
            return Served(spec, None, dependencies)
        # Graphs that wait to learn what this brings must not have to wait for its download too.
        self.changed()
        fetched = await self._loader.fetch(attempt)
        if scanner.note_weight_files(spec.source.main, fetched.weight_files):
            return None
        loaded = await self._build(attempt, fetched, graph, dependencies)
        # A model file that was written to meanwhile may have been read half old and half new. Code is exempt,
        # since it was read in one moment and may write files of its own as it starts.
        if not spec.source.runs_code and await self._files_have_changed(step, entry):
            await self._loader.unload(loaded)
            raise LoadError("its files changed while they were being read")
        return Served(spec, loaded, dependencies)

    async def _build(
        self, attempt: Attempt, fetched: Fetched, graph: Graph | None, dependencies: GraphDependencies | None
    ) -> LoadedVersion:
        if dependencies:
            self._waiting = dependencies.models, asyncio.get_running_loop().create_future()
        self.changed()
        if self._waiting and dependencies and dependencies.models:
            await self._waiting[1]
        loaded = await self._loader.load(attempt, fetched, graph)
        try:
            return with_typed_ports(loaded, self._records)
        except LoadError:
            await self._loader.unload(loaded)
            raise

    async def _while_desired(
        self,
        step: Load,
        entry: ModelEntry | None,
        is_replaced: Callable[[], bool],
        loading: Awaitable[Served | None],
    ) -> Served | None:
        """Code may hang as it starts, and its correction must not have to wait for that."""
        task = asyncio.ensure_future(loading)
        try:
            while not (await asyncio.wait([task], timeout=_STILL_DESIRED_SECONDS))[0]:
                if (await self._files_have_changed(step, entry) or is_replaced()) and task.cancel():
                    await asyncio.wait([task])
                    self._attempted.pop(step.version, None)
                    return None
            return task.result()
        finally:
            task.cancel()

    async def _files_have_changed(self, step: Load, entry: ModelEntry | None) -> bool:
        """Changed data does not count, since the code that is starting may be what writes it."""
        found = await run_blocking(lambda: self.scanner.scan(entry))
        return isinstance(found, ModelScan) and not step.spec.source.has_files_of(found.sources.get(step.version))

    def _swap(self, version: int, new: Served | None) -> None:
        old = self.table.served.get(version)
        if old and old.is_resident:
            self.scanner.data_files.pop(version, None)
            self.draining[asyncio.create_task(self._free(old))] = old
        if new:
            self.table.put(version, new)
        else:
            self.revision += 1
            self.table.remove(version, State.UNLOADING if old and old.is_resident else State.END)
        if new and new.loaded and new.is_resident and (data_files := self._loader.data_files.get(new.loaded.id)):
            self.scanner.data_files[version] = data_files
        self.changed()

    async def _free(self, old: Served) -> None:
        assert old.loaded
        await self._loader.unload(old.loaded)
        await self.last_good.note_freed(old.loaded)
        self.draining = {task: each for task, each in self.draining.items() if each is not old}
        if self.table.states.get(old.loaded.version) is State.UNLOADING:
            self.table.states[old.loaded.version] = State.END
        self.changed()
