"""Takes one model through the steps of its plan: load beside the old version, swap, and free the old one."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.errors import LoadError
from corkage.repository.data_files import DataFiles
from corkage.repository.dependencies import GraphDependencies, with_typed_ports
from corkage.repository.discovery import ModelScan
from corkage.repository.loader import Attempt, Loader, NamesOtherFiles
from corkage.repository.plan import Load, Retire, VersionSpec, next_step
from corkage.repository.records import LoadedVersion, ModelRecord, Records, State, Status
from corkage.repository.scanner import Scanner, ScanResult
from corkage.repository.storage.interface import StorageError
from corkage.runtime.threads import run_blocking
from corkage.telemetry.counters import ServableKind

log = logging.getLogger(__name__)

_STILL_DESIRED_SECONDS = 2
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 300
# A reload waits this long for the requests of old versions, so that it can usually report them as gone.
_DRAIN_WAIT_SECONDS = 2

_Loading = tuple[LoadedVersion, DataFiles | None]


class _Superseded(Exception):
    """A load was given up, because its spec is out of date."""


class _Failure(NamedTuple):
    spec: VersionSpec
    reason: LoadError
    back_off: float
    retry_at: float


class _Serving(NamedTuple):
    spec: VersionSpec
    loaded: LoadedVersion
    dependencies: GraphDependencies | None


class ModelReconciler:
    """Brings one name to its `entry`, in a task of its own, so that a slow load or an outage delays no other model.

    It calls `on_change` whenever its record, its dependencies or what it is doing have changed.
    """

    def __init__(
        self, name: str, loader: Loader, cache_dir: Path | None, records: Records, on_change: Callable[[str], None]
    ) -> None:
        self._name, self._loader, self._records, self._changed = name, loader, records, partial(on_change, name)
        self.entry: ModelEntry | None = None
        self.scanner = Scanner(cache_dir)
        self._serving: dict[int, _Serving] = {}
        self._draining: dict[asyncio.Task[None], _Serving] = {}
        self._failures: dict[int, _Failure] = {}
        # These belong to the graphs that are being loaded or have failed to load.
        self._attempted: dict[int, GraphDependencies] = {}
        self._waiting: tuple[frozenset[str], asyncio.Future[None]] | None = None
        self._has_read_subconfig = False

        self._statuses: dict[int, Status] = {}
        self._kinds: dict[int, ServableKind] = {}
        self._error: LoadError | None = None
        self._warnings: tuple[str, ...] = ()
        self._load_failures = 0

        self._task: asyncio.Task[None] | None = None
        self._next_pass: Callable[[], Awaitable[None]] | None = None
        self._requested_entry: ModelEntry | None = None
        # This is false during a poll that has not yet found anything to do.
        self.is_changing = False
        # The last pass ended on these. While neither changes, a poll has nothing to do.
        self._settled: tuple[ModelEntry | None, ScanResult] | None = None

    def record(self) -> ModelRecord:
        versions = {version: each.loaded for version, each in self._serving.items()}
        statuses, kinds, is_desired = dict(self._statuses), dict(self._kinds), self.entry is not None
        return ModelRecord(versions, statuses, kinds, self._error, self._warnings, is_desired, self._load_failures)

    def graph_dependencies(self) -> list[GraphDependencies]:
        loaded = [each.dependencies for each in (*self._draining.values(), *self._serving.values())]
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
        return self._settled != (self.entry, scan) or bool(self._failures and self._due_for_retry())

    def retry_soon(self) -> None:
        """Lets the next poll try failed versions again, without their back-off."""
        self._failures = {version: failure._replace(retry_at=0) for version, failure in self._failures.items()}

    def request(self, *, force: bool = False, settle_seconds: float = 0) -> None:
        """Asks for a pass through the plan, after the one that may be running.

        With `force`, storage is listed afresh and failed versions are tried at once. A poll gives `settle_seconds`,
        for which files must stay unchanged before they are loaded.
        """
        if force or not self._next_pass:
            self._next_pass = partial(self._take_steps, force, settle_seconds)
        self.is_changing |= not settle_seconds or self.has_new_entry
        self._requested_entry = self.entry
        self._task = self._task or asyncio.create_task(self._run())

    async def finished(self) -> None:
        """Waits for the passes that have been requested, and briefly for the versions that they displaced."""
        if task := self._task:
            await asyncio.shield(task)
        if self._draining:
            await asyncio.wait(self._draining, timeout=_DRAIN_WAIT_SECONDS)

    async def close(self) -> None:
        self._changed = partial(lambda: None)
        for task in (tasks := [*filter(None, [self._task]), *self._draining]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for files in self.scanner.data_files.values():
            files.close()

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

    async def _take_steps(self, force: bool, settle_seconds: float) -> None:
        entry, due = self.entry, set(self._failures) if force else self._due_for_retry()
        found = await run_blocking(lambda: self.scanner.scan(entry, force=force))
        changing: set[int] = set()
        if isinstance(found, ModelScan) and (step := self._plan(found, due)):
            self.is_changing = True
            if settle_seconds and self._must_settle(step):
                await asyncio.sleep(settle_seconds)
                before, found = found.sources, await run_blocking(lambda: self.scanner.scan(entry))
                if isinstance(found, ModelScan):
                    changing = {version for version, files in found.sources.items() if files != before.get(version)}

        self._report(entry, found)
        if isinstance(found, StorageError):
            self._settled = None
            return
        while step := self._plan(found, due, changing):
            due.discard(step.version)
            if isinstance(step, Retire):
                self._swap(step.version, None, None)
                log.info("Retired %r version %d", self._name, step.version)
            elif await self._load(step, entry):
                found = found._replace(sources=found.sources | {step.version: self._serving[step.version].spec.source})
        if not changing:
            self._forget_abandoned_loads(found)
        self._settled = None if changing else (entry, found)

    def _due_for_retry(self) -> set[int]:
        return {version for version, failure in self._failures.items() if failure.retry_at <= time.monotonic()}

    def _plan(self, found: ModelScan, due: Collection[int], changing: Collection[int] = ()) -> Load | Retire | None:
        serving = {version: each.spec for version, each in self._serving.items()}
        failed = {version: failure.spec for version, failure in self._failures.items() if version not in due}
        return next_step(found.entry, found.sources, serving, failed, changing)

    def _must_settle(self, step: Load | Retire) -> bool:
        """New files may still be being copied, and a folder that is being replaced is missing for a moment."""
        if isinstance(step, Load):
            return step.version not in self._serving or self._serving[step.version].spec.source != step.spec.source
        return self.entry is not None

    async def _load(self, step: Load, entry: ModelEntry | None) -> bool:
        """Tells whether the version is now served. `entry` is the one that the step was planned from."""
        (version, spec), started = step, time.monotonic()
        self._set_status(version)
        if spec.source.changed_data and version not in self._failures:
            log.info("Starting %r again, since %r has changed", self._name, spec.source.changed_data[0][0])
        try:
            may_hang = self._loader.is_serving and not spec.source.is_model
            attempt = self._attempt(step, entry)
            loaded, data_files = await (self._while_desired(step, entry, attempt) if may_hang else attempt)
        except NamesOtherFiles as news:
            self.scanner.note_weight_files(spec.source.main, news.names)
            raise _Superseded from None
        except LoadError as error:
            self._record_failure(version, spec, error.detached())
            return False
        self._failures.pop(version, None)
        if dependencies := self._attempted.pop(version, None):
            dependencies = dependencies._replace(loaded_from=spec.entry)
        spec = spec._replace(source=spec.source._replace(changed_data=()))
        self._swap(version, _Serving(spec, loaded, dependencies), data_files)
        self._loader.log.loaded(loaded, time.monotonic() - started)
        return True

    async def _attempt(self, step: Load, entry: ModelEntry | None) -> _Loading:
        (version, spec), scanner = step, self.scanner
        weight_files = scanner.weight_files.get(spec.source.main, [])
        attempt = Attempt(scanner.storage(spec.entry), version, spec, weight_files, scanner.data_files.get(version))
        graph, dependencies = await self._loader.read_graph(attempt)
        self._has_read_subconfig = True
        if dependencies:
            self._attempted[version] = dependencies
            self._waiting = dependencies.models, asyncio.get_running_loop().create_future()
        else:
            self._attempted.pop(version, None)
        self._changed()
        if self._waiting and dependencies and dependencies.models:
            await self._waiting[1]
        loaded, data_files = await self._loader.load(attempt, graph)
        try:
            # A model file that was written to meanwhile may have been read half old and half new. Code is exempt,
            # since it was read in one moment and may write files of its own as it starts.
            if spec.source.is_model and await self._files_have_changed(step, entry):
                raise LoadError("its files changed while they were being read")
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

    def _swap(self, version: int, new: _Serving | None, data_files: DataFiles | None) -> None:
        if old := self._serving.pop(version, None):
            freeing = self._free(old, self.scanner.data_files.pop(version, None))
            self._draining[asyncio.create_task(freeing)] = old
        if new:
            self._serving[version] = new
            self._kinds.pop(version, None)
            self._kinds[version] = new.loaded.info.kind
        if data_files:
            self.scanner.data_files[version] = data_files
        self._set_status(version, State.UNLOADING)

    async def _free(self, old: _Serving, data_files: DataFiles | None) -> None:
        await self._loader.unload(old.loaded, data_files)
        self._draining = {task: each for task, each in self._draining.items() if each is not old}
        if self._statuses[old.loaded.version].state is State.UNLOADING:
            self._statuses[old.loaded.version] = Status(State.END)
        self._changed()

    def _set_status(self, version: int, unless_serving: State = State.LOADING) -> None:
        reason = self._failures[version].reason if version in self._failures else None
        if serving := self._serving.get(version):
            verification = serving.loaded.verification
            self._statuses[version] = Status(State.AVAILABLE, reason, verification.warning if verification else None)
        else:
            self._statuses[version] = Status(unless_serving, reason if unless_serving is State.LOADING else None)
        self._changed()

    def _record_failure(self, version: int, spec: VersionSpec, reason: LoadError) -> None:
        self._load_failures += 1
        last = self._failures.get(version)
        again = last is not None and spec.same_as(last.spec)
        back_off = min(2 * last.back_off, _LONGEST_RETRY_SECONDS) if last and again else _FIRST_RETRY_SECONDS
        self._failures[version] = _Failure(spec, reason, back_off, time.monotonic() + back_off)
        self._set_status(version)
        # A file that is still being copied fails in the same words each time, with other sizes.
        if last is None or re.sub(r"\d+", "", str(last.reason)) != re.sub(r"\d+", "", str(reason)):
            keeps = "; what was loaded before keeps serving" if self._serving else ""
            text = f"{reason}\n{reason.details}".rstrip()
            log.error("Cannot load %r version %d%s: %s", self._name, version, keeps, text)

    def _forget_abandoned_loads(self, found: ModelScan) -> None:
        """A load is not tried again once its version is gone or superseded, or its change has been taken back."""
        for version, status in list(self._statuses.items()):
            if version in self._failures or status.state is State.LOADING:
                step = self._plan(found, due=[version])
                if not isinstance(step, Load) or step.version != version:
                    self._failures.pop(version, None)
                    self._attempted.pop(version, None)
                    self._set_status(version, State.END)

    def _report(self, entry: ModelEntry | None, found: ScanResult) -> None:
        problem, warnings = (
            (found.error, found.warnings) if isinstance(found, ModelScan) else (str(found), self._warnings)
        )
        # Each attempt to reach a bucket fails with its own times and ids in the text, so only the first is logged.
        if problem and not self._error:
            keeps = "; what is loaded keeps serving" if self._serving else ""
            log.error("Cannot find the files of %r%s: %s", self._name, keeps, problem)
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%r: %s", self._name, warning)
        text = "\n".join(filter(None, [entry.error if entry else None, problem]))
        self._error, self._warnings = StorageError(text) if problem else None, warnings
