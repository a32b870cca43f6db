"""Takes one model through the steps of its plan: load beside the old version, swap, and free the old one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.errors import LoadError
from corkage.formats.discovery import ModelScan
from corkage.formats.partial_replacement import Accepted, refuse_partial_replacement
from corkage.lifecycle.data_files import DataFiles
from corkage.lifecycle.dependencies import GraphDependencies, with_typed_ports
from corkage.lifecycle.last_good import LastGoodVersions
from corkage.lifecycle.loader import Attempt, Loader, NamesOtherFiles
from corkage.lifecycle.plan import Load, Retire, Serving, VersionSpec, next_step, selected_versions
from corkage.lifecycle.scanner import Scanner, ScanResult
from corkage.lifecycle.version_table import Served, VersionTable
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import Graph
from corkage.serving.records import LoadedVersion, Records, State
from corkage.storage.interface import StorageError

log = logging.getLogger(__name__)

_STILL_DESIRED_SECONDS = 2
# A reload waits this long for the requests of old versions, so that it can usually report them as gone.
_DRAIN_WAIT_SECONDS = 2

_Loading = tuple[LoadedVersion | None, DataFiles | None]


class _Superseded(Exception):
    """A load was given up, because its spec is out of date."""


class ModelReconciler:
    """Brings one name to its `entry`, in a task of its own, so that a slow load or an outage delays no other model.

    A model that sleeps takes the same steps, except that a load only offers the version to clients and builds nothing.
    Where a model in memory would go on serving an old version, one that wakes loads that version's last good files.
    It calls `on_change` whenever its table, its dependencies or what it is doing have changed.
    """

    def __init__(
        self, name: str, loader: Loader, server: ServerSettings, records: Records, on_change: Callable[[str], None]
    ) -> None:
        self.name, self._loader, self._records, self._changed = name, loader, records, partial(on_change, name)
        self.entry: ModelEntry | None = None
        self.scanner, self.table = Scanner(server.cache_dir), VersionTable(name)
        self._last_good = LastGoodVersions(name, self.scanner, server.cache_folder)
        self._accepted: dict[int, Accepted] = {}
        self.is_awake = True
        # This counts the changes to what clients are offered, which waking and sleeping are not.
        self.revision = 0
        self._draining: dict[asyncio.Task[None], Served] = {}
        # These belong to the graphs that are being loaded or have failed to load.
        self._attempted: dict[int, GraphDependencies] = {}
        self._waiting: tuple[frozenset[str], asyncio.Future[None]] | None = None
        self._has_read_subconfig = False

        self._task: asyncio.Task[None] | None = None
        self._next_pass: Callable[[], Awaitable[None]] | None = None
        self._requested_entry: ModelEntry | None = None
        # This is false during a poll that has not yet found anything to do.
        self.is_changing = False
        # The last pass ended on these. While neither changes, a poll has nothing to do.
        self._settled: tuple[ModelEntry | None, ScanResult] | None = None
        self._last_scan: tuple[ModelEntry | None, ModelScan] | None = None

    def assign(self, entry: ModelEntry | None) -> None:
        if entry and not entry.error:
            before, is_at_start = self.table.settings, entry.settings.load == "at_start"
            if not before or not entry.settings.may_sleep or (is_at_start and before.load != "at_start"):
                self.is_awake = is_at_start
        self.entry = entry
        self.table.desire(entry)

    def wake(self, settle_seconds: float) -> None:
        self.is_awake = self.is_changing = True
        self.request(settle_seconds=settle_seconds, is_wake=True)

    def sleep(self) -> None:
        """Frees every version after its last request, and goes on offering it."""
        self.is_awake = False
        for version, each in list(self.table.served.items()):
            if version in self.table.failures and version not in self._last_good:
                # Its files have been replaced by some that do not load, so there is nothing left to offer.
                self._swap(version, None, None)
                self.table.states[version], self._settled = State.LOADING, None
            elif each.loaded:
                self._swap(version, each.asleep(), None)
        self._changed()

    @property
    def is_irreplaceable(self) -> bool:
        """Whether a version that is in memory has no copy of its files, and so might not load again."""
        return any(each.is_resident and version not in self._last_good for version, each in self.table.served.items())

    def graph_dependencies(self) -> list[GraphDependencies]:
        loaded = [each.dependencies for each in (*self._draining.values(), *self.table.served.values())]
        return [*filter(None, loaded), *self._attempted.values()]

    @property
    def awaited_models(self) -> frozenset[str]:
        """The models that a graph is waiting for. `stop_waiting` lets it load, or makes it fail."""
        return self._waiting[0] if self._waiting and not self._waiting[1].done() else frozenset()

    @property
    def may_bring_models(self) -> bool:
        """Until a change has been read, it may turn out to be a graph with a subconfig."""
        return self.is_changing and not self._has_read_subconfig

    def stop_waiting(self, error: LoadError | None) -> None:
        assert self._waiting
        if error:
            self._waiting[1].set_exception(error)
        else:
            self._waiting[1].set_result(None)

    @property
    def is_running(self) -> bool:
        return self._task is not None

    @property
    def has_new_entry(self) -> bool:
        return self.entry is not self._requested_entry

    def has_work(self, scan: ScanResult) -> bool:
        return self._settled != (self.entry, scan) or bool(self.table.failures and self._due_for_retry())

    def request(self, *, force: bool = False, settle_seconds: float = 0, is_wake: bool = False) -> None:
        """Asks for a pass through the plan, after the one that may be running.

        With `force`, storage is listed afresh and failed versions are tried at once. A poll gives `settle_seconds`,
        for which files must stay unchanged before they are loaded. A wake leaves new versions to polls and reloads.
        """
        if force or not self._next_pass:
            self._next_pass = partial(self._take_steps, force, settle_seconds, is_wake)
        self.is_changing |= not settle_seconds or self.has_new_entry
        self._requested_entry = self.entry
        self._task = self._task or asyncio.create_task(self._run())

    async def tried(self) -> None:
        """Waits for the passes that have been requested."""
        if task := self._task:
            await asyncio.shield(task)

    async def finished(self) -> None:
        """Waits for those passes, and briefly for the versions that they displaced."""
        await self.tried()
        if self._draining:
            await asyncio.wait(self._draining, timeout=_DRAIN_WAIT_SECONDS)

    async def close(self) -> None:
        self._changed = partial(lambda: None)
        for task in (tasks := [*filter(None, [self._task]), *self._draining]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for files in self.scanner.data_files.values():
            files.close()
        await self._last_good.close()

    async def _run(self) -> None:
        try:
            while take_steps := self._next_pass:
                self._next_pass = None
                try:
                    await take_steps()
                except _Superseded:
                    self._next_pass = self._next_pass or take_steps
                finally:
                    self._has_read_subconfig = False
        finally:
            self._task, self.is_changing = None, False
            self._changed()

    async def _take_steps(self, force: bool, settle_seconds: float, is_wake: bool) -> None:
        entry, table = self.entry, self.table
        due = set(table.failures) if force else self._due_for_retry()
        if is_wake:
            # Callers do not wait for another try at files that have failed, if there are good ones to answer with.
            due -= {version for version in table.served if version in self._last_good}
        found = await self._scan(entry, force=force, only_known=is_wake)
        changing: set[int] = set()
        if isinstance(found, ModelScan) and (step := self._plan(found, due)):
            self.is_changing = True
            if settle_seconds and self._must_settle(step):
                await asyncio.sleep(settle_seconds)
                before, found = found.sources, await self._scan(entry, force=False, only_known=is_wake)
                if isinstance(found, ModelScan):
                    changing = {version for version, files in found.sources.items() if files != before.get(version)}

        self._report(entry, found)
        self._settled = None
        if isinstance(found, ModelScan):
            self._last_scan = entry, found
            found = await self._follow_plan(entry, found, due, changing, force=force)
            if not changing:
                self._forget_abandoned_loads(found)
                await self._forget_retired_versions()
                self._settled = entry, found
        elif self._unloaded_versions() and self._last_scan:
            while step := self._step_back(self._last_scan[1], due):
                await self._restore(step)
            # An earlier download may answer those who have called a sleeping model during an outage.
            await self._follow_plan(*self._last_scan, due, changing, force=False)
        # No step will load these, so they are withdrawn, and their callers get an error instead of waiting.
        for version in self._unloaded_versions() - changing:
            self._swap(version, None, None)

    async def _scan(self, entry: ModelEntry | None, *, force: bool, only_known: bool) -> ScanResult:
        found = await run_blocking(lambda: self.scanner.scan(entry, force=force))
        if not (only_known and isinstance(found, ModelScan) and self._last_scan and self._last_scan[0] is entry):
            return found
        known = {version: files for version, files in found.sources.items() if version in self._last_scan[1].sources}
        return found._replace(sources=known or found.sources)

    async def _follow_plan(
        self, entry: ModelEntry | None, found: ModelScan, due: set[int], changing: Collection[int], *, force: bool
    ) -> ModelScan:
        """Gives the scan as it is now that changed data has been read."""
        while True:
            await self._last_good.copy_new_loads(self.table, entry, found)
            step = self._plan(found, due, changing)
            if not step and (back := self._step_back(found, due, changing)):
                await self._restore(back)
                continue
            # An entry that has been replaced meanwhile has no say in the routes.
            if found.entry and not found.entry.error and entry is self.entry:
                selected = selected_versions(found.entry, found.sources, *self._serving_and_failed(due))
                self.table.select(selected, is_settled=not step and not changing)
            if not step:
                return found
            due.discard(step.version)
            if isinstance(step, Retire):
                self._swap(step.version, None, None)
                log.info("Retired %r version %d", self.name, step.version)
            elif await self._load(step, entry, force=force):
                found = found._replace(
                    sources=found.sources | {step.version: self.table.served[step.version].spec.source}
                )

    def _due_for_retry(self) -> set[int]:
        """Only a call tells whether a sleeping model loads now."""
        return self.table.due_for_retry() if self.is_awake else set()

    def _unloaded_versions(self) -> set[int]:
        """The versions that an awake model offers and does not have in memory."""
        return {version for version, each in self.table.served.items() if self.is_awake and not each.is_resident}

    def _serving_and_failed(self, due: Collection[int]) -> tuple[Serving, dict[int, VersionSpec]]:
        serving = {version: each.spec for version, each in self.table.served.items()}
        failed = {version: failure.spec for version, failure in self.table.failures.items() if version not in due}
        return {**serving, **dict.fromkeys(self._unloaded_versions())}, failed

    def _plan(self, found: ModelScan, due: Collection[int], changing: Collection[int] = ()) -> Load | Retire | None:
        return next_step(found.entry, found.sources, *self._serving_and_failed(due), changing, self.table.kept())

    def _step_back(self, found: ModelScan, due: Collection[int], changing: Collection[int] = ()) -> Load | None:
        """The return to a last good version that the plan would not retire, had the model stayed in memory."""
        (serving, failed), kept = self._serving_and_failed(due), self.table.kept()
        for version, good in self._last_good.newest_first():
            if not serving.get(version):
                as_before = {**serving, version: good.served.spec}
                step = next_step(found.entry, found.sources, as_before, failed, changing, kept)
                # While the model sleeps, it is enough that the version is on offer.
                if step != Retire(version) and (self.is_awake or step is None):
                    return Load(version, good.served.spec)
        return None

    def _must_settle(self, step: Load | Retire) -> bool:
        """New files may still be being copied, and a folder that is being replaced is missing for a moment."""
        if isinstance(step, Load):
            served = self.table.served.get(step.version)
            return not served or served.spec.source != step.spec.source
        return self.entry is not None

    async def _load(self, step: Load, entry: ModelEntry | None, *, force: bool) -> bool:
        """Tells whether the version is now served. `entry` is the one that the step was planned from."""
        (version, spec), table, started = step, self.table, time.monotonic()
        if version not in table.served:
            table.states[version] = State.LOADING
        self._changed()
        if spec.source.changed_data and version not in table.failures:
            log.info("Starting %r again, since %r has changed", self.name, spec.source.changed_data[0][0])
        before = table.served.get(version)
        is_proven = bool(before and before.loaded and spec.same_as(before.spec))
        try:
            if not force and (accepted := self._accepted.get(version)):
                refuse_partial_replacement(accepted, spec.source, self.scanner.weight_files.get(spec.source.main, ()))
            may_hang = self._loader.is_serving and spec.source.runs_code
            attempt = self._attempt(step, entry, is_proven)
            loaded, data_files = await (self._while_desired(step, entry, attempt) if may_hang else attempt)
        except NamesOtherFiles as news:
            self.scanner.note_weight_files(spec.source.main, news.names)
            raise _Superseded from None
        except LoadError as error:
            table.fail(version, spec, error.detached(), self._last_good.offer(version))
            self._changed()
            return False
        table.failures.pop(version, None)
        self._accepted[version] = Accepted(spec.source, has_loaded=bool(loaded))
        if dependencies := self._attempted.pop(version, None):
            dependencies = dependencies._replace(loaded_from=spec.entry)
        if loaded and is_proven and before and before.loaded:
            loaded = loaded._replace(earlier_id=before.loaded.first_id)
        table.events["loads"] += bool(loaded)
        self.revision += not (before and spec.same_as(before.spec))
        spec = spec._replace(source=spec.source._replace(changed_data=()))
        self._swap(version, Served(spec, loaded, dependencies), data_files)
        if loaded:
            self._loader.log.loaded(loaded, time.monotonic() - started, is_again=is_proven)
        else:
            log.info("Offering %r version %d, which loads when it is called", self.name, version)
        return True

    async def _restore(self, step: Load) -> None:
        """Serves a version's last good files and settings again. The failure of its present ones stays on record."""
        (version, spec), table, started = step, self.table, time.monotonic()
        good, self._accepted[version] = self._last_good[version], Accepted(spec.source, has_loaded=True)
        self._swap(version, good.served, None)
        if not self.is_awake:
            return
        try:
            attempt, graph = await run_blocking(good.attempt)
            loaded, data_files = await self._build(attempt, graph, good.served.dependencies)
        except LoadError as error:
            await self._last_good.forget(version)
            if version in table.failures:
                log.error("Cannot load the last good files of %r version %d either: %s", self.name, version, error)
                table.remove(version, State.LOADING)
            else:
                table.fail(version, spec, error.detached(), None)
            self._changed()
            return
        assert good.served.loaded
        loaded = loaded._replace(earlier_id=good.served.loaded.first_id)
        if data_files and good.data_files:
            data_files.watch_instead(good.data_files)
        table.events["loads"] += 1
        self._last_good.note_restored(loaded)
        self._swap(version, good.served._replace(loaded=loaded), data_files)
        seconds = time.monotonic() - started
        log.info("Loaded %r version %d as it last served (%.1f s)", self.name, version, seconds)

    async def _attempt(self, step: Load, entry: ModelEntry | None, is_proven: bool) -> _Loading:
        (version, spec), scanner = step, self.scanner
        files = scanner.weight_files.get(spec.source.main, []), scanner.data_files.get(version)
        attempt = Attempt(scanner.storage(spec.entry), version, spec, *files, is_proven)
        graph, dependencies = await self._loader.read_graph(attempt)
        self._has_read_subconfig = True
        if dependencies:
            self._attempted[version] = dependencies
        else:
            self._attempted.pop(version, None)
        if not self.is_awake:
            return None, None
        loaded, data_files = await self._build(attempt, graph, dependencies)
        # A model file that was written to meanwhile may have been read half old and half new. Code is exempt,
        # since it was read in one moment and may write files of its own as it starts.
        if not spec.source.runs_code and await self._files_have_changed(step, entry):
            await self._loader.unload(loaded, data_files)
            raise LoadError("its files changed while they were being read")
        return loaded, data_files

    async def _build(
        self, attempt: Attempt, graph: Graph | None, dependencies: GraphDependencies | None
    ) -> tuple[LoadedVersion, DataFiles | None]:
        if dependencies:
            self._waiting = dependencies.models, asyncio.get_running_loop().create_future()
        self._changed()
        if self._waiting and dependencies and dependencies.models:
            await self._waiting[1]
        loaded, data_files = await self._loader.load(attempt, graph)
        try:
            return with_typed_ports(loaded, self._records), data_files
        except LoadError:
            await self._loader.unload(loaded, data_files)
            raise

    async def _while_desired(self, step: Load, entry: ModelEntry | None, loading: Awaitable[_Loading]) -> _Loading:
        """Code may hang as it starts, and its correction must not have to wait for that."""
        task = asyncio.ensure_future(loading)
        try:
            while not (await asyncio.wait([task], timeout=_STILL_DESIRED_SECONDS))[0]:
                if (await self._files_have_changed(step, entry) or self.entry is not entry) and task.cancel():
                    await asyncio.wait([task])
                    self._attempted.pop(step.version, None)
                    raise _Superseded
            return task.result()
        finally:
            task.cancel()

    async def _files_have_changed(self, step: Load, entry: ModelEntry | None) -> bool:
        """Changed data does not count, since the code that is starting may be what writes it."""
        found = await run_blocking(lambda: self.scanner.scan(entry))
        return isinstance(found, ModelScan) and not step.spec.source.has_files_of(found.sources.get(step.version))

    def _swap(self, version: int, new: Served | None, data_files: DataFiles | None) -> None:
        old = self.table.served.get(version)
        if old and old.is_resident:
            freeing = self._free(old, self.scanner.data_files.pop(version, None))
            self._draining[asyncio.create_task(freeing)] = old
        if new:
            self.table.put(version, new)
        else:
            self.revision += 1
            self.table.remove(version, State.UNLOADING if old and old.is_resident else State.END)
        if data_files:
            self.scanner.data_files[version] = data_files
        self._changed()

    async def _free(self, old: Served, data_files: DataFiles | None) -> None:
        assert old.loaded
        await self._loader.unload(old.loaded, data_files)
        await self._last_good.note_freed(old.loaded)
        self._draining = {task: each for task, each in self._draining.items() if each is not old}
        if self.table.states.get(old.loaded.version) is State.UNLOADING:
            self.table.states[old.loaded.version] = State.END
        self._changed()

    def _forget_abandoned_loads(self, found: ModelScan) -> None:
        """A load is not tried again once its version is gone or superseded, or its change has been taken back."""
        table = self.table
        for version in {*table.failures, *(each for each, state in table.states.items() if state is State.LOADING)}:
            step = self._plan(found, due=[version])
            if not isinstance(step, Load) or step.version != version:
                table.failures.pop(version, None)
                self._attempted.pop(version, None)
                if version not in table.served:
                    table.states[version] = State.END
                self._changed()

    async def _forget_retired_versions(self) -> None:
        """A sleeping model retires a version for a successor that it has not tried, and may yet need the old one."""
        in_use = {*self.table.served, *self.table.failures}
        self._accepted = {version: files for version, files in self._accepted.items() if version in in_use}
        if self.is_awake or not in_use:
            for version, _ in self._last_good.newest_first():
                if version not in self.table.served:
                    await self._last_good.forget(version)

    def _report(self, entry: ModelEntry | None, found: ScanResult) -> None:
        table = self.table
        problem, warnings = str(found) if isinstance(found, StorageError) else found.error, table.warnings
        if isinstance(found, ModelScan):
            gone = sorted((table.kept() & table.served.keys()) - found.sources.keys())
            warnings = (
                *found.warnings,
                *(f"the files of version {each} are gone, but it is routed to" for each in gone),
            )
        # Each attempt to reach a bucket fails with its own times and ids in the text, so only the first is logged.
        if problem and not table.storage_error:
            keeps = "; what is loaded keeps serving" if table.is_resident else ""
            log.error("Cannot find the files of %r%s: %s", self.name, keeps, problem)
        for warning in warnings:
            if warning not in table.warnings:
                log.warning("%r: %s", self.name, warning)
        text = "\n".join(filter(None, [entry.error if entry else None, problem]))
        table.storage_error, table.warnings = StorageError(text) if problem else None, warnings
