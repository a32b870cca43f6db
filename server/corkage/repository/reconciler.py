"""Takes one model through the steps of its plan: load beside the old, swap, free."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from corkage.config.config_file import ModelEntry
from corkage.engines.files import is_model_file
from corkage.errors import LoadError
from corkage.repository.discovery import Found, find_versions
from corkage.repository.engine_selector import Loaded
from corkage.repository.load_log import log_load
from corkage.repository.loader import Attempt, GraphDependencies, Loader, NamesOtherFiles
from corkage.repository.plan import Load, Retire, VersionSpec, next_step
from corkage.repository.registry import LoadedVersion, ModelRecord, State, Status
from corkage.repository.storage.fingerprints import ScanCache
from corkage.repository.storage.interface import Storage, StorageError
from corkage.repository.storage.locations import open_storage
from corkage.runtime.threads import run_blocking
from corkage.telemetry.counters import NO_VERSION

log = logging.getLogger(__name__)

_STILL_WANTED_SECONDS = 2
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 300

ScanResult = Found | StorageError


class _Superseded(Exception):
    """A load was given up, because its recipe is out of date."""


class Failure(NamedTuple):
    spec: VersionSpec
    reason: LoadError
    back_off: float
    retry_at: float


class Neighbours(Protocol):
    """The other models, which matter to graphs."""

    async def provide(self, name: str, needs: GraphDependencies) -> None: ...

    def swapped(self, name: str) -> None: ...

    def needs_changed(self) -> None: ...


class ModelReconciler:
    def __init__(
        self, name: str, record: ModelRecord, loader: Loader, neighbours: Neighbours, cache_dir: Path | None
    ) -> None:
        self._neighbours = neighbours
        self._name, self.record, self._loader, self._cache_dir = name, record, loader, cache_dir
        self.entry: ModelEntry | None = None
        self._storage: tuple[str, Storage] | None = None
        self._scan_cache: ScanCache[Found] = ScanCache()
        self._named_files: dict[str, list[str]] = {}
        self._failures: dict[int, Failure] = {}
        # Of each instance that has not been freed, and of each version's last attempt.
        self.needs: dict[LoadedVersion | int, GraphDependencies] = {}
        self._busy = asyncio.Lock()
        self._draining: set[asyncio.Task[None]] = set()
        # What the last convergence ended on. While neither changes, a poll has nothing to do.
        self._settled: tuple[ModelEntry | None, ScanResult] | None = None

    def scan(self, entry: ModelEntry | None, *, force: bool = False) -> ScanResult:
        """Blocks."""
        try:
            if entry is None:
                return Found(None, {})
            search = partial(find_versions, self._storage_for(entry), entry, self._named_files, force=force)
            return self._with_changed_data(self._scan_cache.repeat(entry, search, afresh=force), force)
        except StorageError as error:
            return error
        except Exception as error:  # Whatever one model's files hold, the others go on.
            log.debug("Looking for the files of %r raised", self._name, exc_info=True)
            return StorageError(f"{type(error).__name__}: {error}")

    def _with_changed_data(self, found: Found, force: bool) -> Found:
        changed = {
            version: found.sources[version]._replace(changed_data=changes)
            for version, instance in list(self.record.instances.items())
            if version in found.sources
            and instance.data_files
            and (changes := instance.data_files.changes(force=force))
        }
        return found._replace(sources=found.sources | changed) if changed else found

    def has_work(self, scan: ScanResult) -> bool:
        retry_is_due = bool(self._failures) and any(
            failure.retry_at <= time.monotonic() for failure in self._failures.values()
        )
        return retry_is_due or self._settled != (self.entry, scan)

    async def reconcile(self, *, settle_seconds: float | None = None) -> bool:
        """Takes steps until none is left, and tells whether what is served has changed.

        A poll gives `settle_seconds`: files must then stay unchanged for that long before they are loaded.
        Without it, someone has asked, so failed versions are also tried again at once.
        """
        async with self._busy:
            before = dict(self.record.instances)
            while True:
                with suppress(_Superseded):
                    await self._take_steps(settle_seconds)
                    return self.record.instances != before

    async def _take_steps(self, settle_seconds: float | None) -> None:
        force = settle_seconds is None
        now = time.monotonic()
        due = {version for version, failure in self._failures.items() if force or failure.retry_at <= now}
        entry = self.entry
        found = await run_blocking(lambda: self.scan(entry, force=force))
        changing: set[int] = set()
        if settle_seconds and isinstance(found, Found) and self._must_settle(self._plan(found, due)):
            await asyncio.sleep(settle_seconds)
            before, found = found.sources, await run_blocking(lambda: self.scan(entry))
            if isinstance(found, Found):
                changing = {version for version, source in found.sources.items() if source != before.get(version)}

        if isinstance(found, StorageError):
            self._report_error(entry, str(found))
            self._settled = None
            return
        self._report_error(entry, found.error)
        self._report_warnings(found.warnings)
        while step := self._plan(found, due, changing):
            due.discard(step.version)
            if isinstance(step, Retire):
                self._retire(step)
            elif instance := await self._load(step, entry):
                found = found._replace(sources=found.sources | {step.version: instance.spec.source})
        if not changing:
            self._forget_failures(found)
            self._end_abandoned_loads()
        self._settled = None if changing else (entry, found)

    async def tried(self) -> None:
        """Returns once the present entry has been acted on."""
        async with self._busy:
            is_new = self._settled is None or self._settled[0] is not self.entry
        if is_new:
            await self.reconcile(settle_seconds=0)

    def follow(self, model: str) -> None:
        """Another model has been swapped or removed."""
        for version, instance in self.record.instances.items():
            if instance in self.needs and model in self.needs[instance].models:
                was_healthy = not instance.servable.error
                instance.servable.follow_models()
                self.record.set_status(version, self._status_of(version))
                if was_healthy and instance.servable.error:
                    log.error("%r cannot serve: %s", self._name, instance.servable.error)
                if was_healthy == bool(instance.servable.error):
                    self._neighbours.swapped(self._name)
        for version, failure in self._failures.items():
            if version in self.needs and model in self.needs[version].models:
                self._failures[version] = failure._replace(retry_at=0)

    async def drained(self, timeout: float) -> None:
        if self._draining:
            await asyncio.wait(self._draining, timeout=timeout)

    def _storage_for(self, entry: ModelEntry) -> Storage:
        location, opened = entry.settings.base_path, self._storage
        if opened is None or opened[0] != location:
            opened = self._storage = location, open_storage(location, self._cache_dir)
        return opened[1]

    def _plan(self, found: Found, due: Collection[int], changing: Collection[int] = ()) -> Load | Retire | None:
        serving = {version: instance.spec for version, instance in self.record.instances.items()}
        failed = {version: failure.spec for version, failure in self._failures.items() if version not in due}
        return next_step(found.entry, found.sources, serving, failed, changing)

    def _must_settle(self, step: Load | Retire | None) -> bool:
        """New files must. So must a retirement, since a folder that is being replaced is missing for a moment."""
        current = self.record.instances.get(step.version) if step else None
        if isinstance(step, Load):
            return current is None or current.spec.source != step.spec.source
        return step is not None and self.entry is not None

    async def _load(self, step: Load, entry: ModelEntry | None) -> LoadedVersion | None:
        """`entry` is the one that the step was planned from."""
        (version, spec), started = step, time.monotonic()
        self.record.set_status(version, self._status_of(version))

        if spec.source.changed_data and version not in self._failures:
            log.info("Starting %r again, since %r has changed", self._name, spec.source.changed_data[0][0])

        async def provide(needs: GraphDependencies) -> None:
            self.needs[version] = needs
            await self._neighbours.provide(self._name, needs)

        current = self.record.instances.get(version)
        named, data_files = self._named_files.get(spec.source.main, []), current.data_files if current else None
        try:
            loading = self._loader.load(Attempt(self._storage_for(spec.entry), spec, provide, named, data_files))
            is_code = not is_model_file(spec.source.main)
            may_hang = is_code and self._loader.probe_before_load
            servable, verification, data_files = await (
                self._while_wanted(step, entry, loading) if may_hang else loading
            )
            description = await run_blocking(servable.describe)
            # A file that was written to meanwhile may have been read half old and half new.
            # Code was read in one moment, and may write files of its own as it starts.
            if not is_code and await self._files_have_changed(step, entry):
                await servable.close()
                raise LoadError("its files changed while they were being read")
        except NamesOtherFiles as news:
            self._named_files[spec.source.main], self._scan_cache = news.names, ScanCache()
            raise _Superseded from None
        except LoadError as error:
            self._record_failure(version, spec, error.detached())
            return None
        self._failures.pop(version, None)
        spec = spec._replace(source=spec.source._replace(changed_data=()))
        instance = LoadedVersion(version, spec, servable, self.record.counters[version], verification, data_files)
        if version in self.needs:
            self.needs[instance] = self.needs.pop(version)
        self._swap(version, instance)
        self.record.set_status(version, self._status_of(version))
        log_load(instance, description, time.monotonic() - started)
        return instance

    async def _while_wanted(self, step: Load, entry: ModelEntry | None, loading: Awaitable[Loaded]) -> Loaded:
        """Code may hang as it starts, and its correction must not have to wait for that."""
        task = asyncio.ensure_future(loading)
        try:
            while not (await asyncio.wait([task], timeout=_STILL_WANTED_SECONDS))[0]:
                if (await self._files_have_changed(step, entry) or self.entry is not entry) and task.cancel():
                    await asyncio.wait([task])
                    if self.needs.pop(step.version, None):
                        self._neighbours.needs_changed()
                    raise _Superseded
            return task.result()
        finally:
            task.cancel()

    async def _files_have_changed(self, step: Load, entry: ModelEntry | None) -> bool:
        """Changed data does not count, since the code that is starting may be what writes it."""
        found = await run_blocking(lambda: self.scan(entry))
        return isinstance(found, Found) and not step.spec.source.has_files_of(found.sources.get(step.version))

    def _retire(self, step: Retire) -> None:
        self._swap(step.version, None)
        self.record.set_status(step.version, Status(State.UNLOADING))
        log.info("Retired %r version %d", self._name, step.version)

    def _swap(self, version: int, instance: LoadedVersion | None) -> None:
        if displaced := self.record.publish(version, instance):
            task = asyncio.create_task(self._free(version, displaced))
            self._draining.add(task)
            task.add_done_callback(self._draining.discard)
        self._neighbours.swapped(self._name)

    async def _free(self, version: int, instance: LoadedVersion) -> None:
        await instance.free()
        if self.needs.pop(instance, None):
            self._neighbours.needs_changed()
        if self.record.statuses[version].state is State.UNLOADING:
            self.record.set_status(version, Status(State.END))

    def _status_of(self, version: int) -> Status:
        failure = self._failures.get(version)
        instance = self.record.instances.get(version)
        if instance and instance.servable.error:
            return Status(State.LOADING, instance.servable.error)
        reason = failure.reason if failure else None
        if instance is None:
            return Status(State.LOADING, reason)
        return Status(State.AVAILABLE, reason, instance.verification.warning if instance.verification else None)

    def _record_failure(self, version: int, spec: VersionSpec, reason: LoadError) -> None:
        self.record.counters[NO_VERSION].events["load_failure", None] += 1
        last = self._failures.get(version)
        again = last is not None and spec.same_as(last.spec)
        back_off = min(2 * last.back_off, _LONGEST_RETRY_SECONDS) if last and again else _FIRST_RETRY_SECONDS
        self._failures[version] = Failure(spec, reason, back_off, time.monotonic() + back_off)
        self.record.set_status(version, self._status_of(version))
        # A file that is still being copied fails in the same words each time, with other sizes.
        if last is None or re.sub(r"\d+", "", str(last.reason)) != re.sub(r"\d+", "", str(reason)):
            keeps = "; what was loaded before keeps serving" if self.record.instances else ""
            log.error(
                "Cannot load %r version %d%s: %s", self._name, version, keeps, f"{reason}\n{reason.details}".rstrip()
            )

    def _forget_failures(self, found: Found) -> None:
        """Those that would not be tried again: the version is gone or superseded, or its change was taken back."""
        for version in list(self._failures):
            step = self._plan(found, due=[version])
            if not isinstance(step, Load) or step.version != version:
                del self._failures[version]
                self.record.set_status(
                    version, self._status_of(version) if version in self.record.instances else Status(State.END)
                )
                if self.needs.pop(version, None):
                    self._neighbours.needs_changed()

    def _end_abandoned_loads(self) -> None:
        for version in self.record.statuses.keys() - self.record.instances.keys() - self._failures.keys():
            if self.record.statuses[version].state is State.LOADING:
                self.record.set_status(version, Status(State.END))

    def _report_warnings(self, warnings: tuple[str, ...]) -> None:
        for warning in warnings:
            if warning not in self.record.warnings:
                log.warning("%r: %s", self._name, warning)
        self.record.warnings = warnings

    def _report_error(self, entry: ModelEntry | None, error: str | None) -> None:
        # Each attempt to reach a bucket fails with its own times and ids in the text, so only the first is logged.
        if error and not self.record.error:
            keeps = "; what is loaded keeps serving" if self.record.instances else ""
            log.error("Cannot find the files of %r%s: %s", self._name, keeps, error)
        self.record.set_error(
            StorageError("\n".join(filter(None, [entry.error if entry else None, error]))) if error else None
        )
