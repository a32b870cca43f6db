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

from corkage.config.config_file import Entry
from corkage.engines.files import is_model_file
from corkage.errors import LoadError
from corkage.repository.discovery import Found, find_versions
from corkage.repository.engine_selector import Loaded
from corkage.repository.load_log import log_load
from corkage.repository.loader import Attempt, Loader, NamesOtherFiles, Needs
from corkage.repository.plan import Load, Recipe, Retire, next_step
from corkage.repository.registry import Instance, Listing, State, Status
from corkage.repository.storage.fingerprints import LastSearch
from corkage.repository.storage.interface import Storage, StorageError
from corkage.repository.storage.locations import open_storage
from corkage.runtime.threads import off_loop
from corkage.telemetry.counters import NO_VERSION

log = logging.getLogger(__name__)

_STILL_WANTED_SECONDS = 2
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 300

Survey = Found | StorageError


class _Superseded(Exception):
    """A load was given up, because its recipe is out of date."""


class Failure(NamedTuple):
    recipe: Recipe
    reason: LoadError
    back_off: float
    retry_at: float


class Neighbours(Protocol):
    """The other models, which matter to graphs."""

    async def provide(self, name: str, needs: Needs) -> None: ...

    def swapped(self, name: str) -> None: ...

    def needs_changed(self) -> None: ...


class Rollout:
    def __init__(
        self, name: str, listing: Listing, loader: Loader, neighbours: Neighbours, cache_dir: Path | None
    ) -> None:
        self._neighbours = neighbours
        self._name, self.listing, self._loader, self._cache_dir = name, listing, loader, cache_dir
        self.entry: Entry | None = None
        self._storage: tuple[str, Storage] | None = None
        self._last_search: LastSearch[Found] = LastSearch()
        self._named_files: dict[str, list[str]] = {}
        self._failures: dict[int, Failure] = {}
        # Of each instance that has not been freed, and of each version's last attempt.
        self.needs: dict[Instance | int, Needs] = {}
        self._busy = asyncio.Lock()
        self._draining: set[asyncio.Task[None]] = set()
        # What the last convergence ended on. While neither changes, a poll has nothing to do.
        self._settled: tuple[Entry | None, Survey] | None = None

    def survey(self, entry: Entry | None, *, asked: bool = False) -> Survey:
        """Blocks."""
        try:
            if entry is None:
                return Found(None, {})
            search = partial(find_versions, self._storage_for(entry), entry, self._named_files, asked=asked)
            return self._with_changed_data(self._last_search.repeat(entry, search, afresh=asked), asked)
        except StorageError as error:
            return error
        except Exception as error:  # Whatever one model's files hold, the others go on.
            log.debug("Looking for the files of %r raised", self._name, exc_info=True)
            return StorageError(f"{type(error).__name__}: {error}")

    def _with_changed_data(self, found: Found, asked: bool) -> Found:
        changed = {
            version: found.sources[version]._replace(changed_data=changes)
            for version, instance in list(self.listing.instances.items())
            if version in found.sources
            and instance.data_files
            and (changes := instance.data_files.changes(asked=asked))
        }
        return found._replace(sources=found.sources | changed) if changed else found

    def has_work(self, survey: Survey) -> bool:
        retry_is_due = bool(self._failures) and any(
            failure.retry_at <= time.monotonic() for failure in self._failures.values()
        )
        return retry_is_due or self._settled != (self.entry, survey)

    async def converge(self, *, settle_seconds: float | None = None) -> bool:
        """Takes steps until none is left, and tells whether what is served has changed.

        A poll gives `settle_seconds`: files must then stay unchanged for that long before they are loaded.
        Without it, someone has asked, so failed versions are also tried again at once.
        """
        async with self._busy:
            before = dict(self.listing.instances)
            while True:
                with suppress(_Superseded):
                    await self._take_steps(settle_seconds)
                    return self.listing.instances != before

    async def _take_steps(self, settle_seconds: float | None) -> None:
        asked = settle_seconds is None
        now = time.monotonic()
        due = {version for version, failure in self._failures.items() if asked or failure.retry_at <= now}
        entry = self.entry
        found = await off_loop(lambda: self.survey(entry, asked=asked))
        changing: set[int] = set()
        if settle_seconds and isinstance(found, Found) and self._must_settle(self._plan(found, due)):
            await asyncio.sleep(settle_seconds)
            before, found = found.sources, await off_loop(lambda: self.survey(entry))
            if isinstance(found, Found):
                changing = {version for version, source in found.sources.items() if source != before.get(version)}

        if isinstance(found, StorageError):
            self._report_fault(entry, str(found))
            self._settled = None
            return
        self._report_fault(entry, found.fault)
        self._report_warnings(found.warnings)
        while step := self._plan(found, due, changing):
            due.discard(step.version)
            if isinstance(step, Retire):
                self._retire(step)
            elif instance := await self._load(step, entry):
                found = found._replace(sources=found.sources | {step.version: instance.recipe.source})
        if not changing:
            self._forget_failures(found)
            self._end_abandoned_loads()
        self._settled = None if changing else (entry, found)

    async def tried(self) -> None:
        """Returns once the present entry has been acted on."""
        async with self._busy:
            is_new = self._settled is None or self._settled[0] is not self.entry
        if is_new:
            await self.converge(settle_seconds=0)

    def follow(self, model: str) -> None:
        """Another model has been swapped or removed."""
        for version, instance in self.listing.instances.items():
            if instance in self.needs and model in self.needs[instance].models:
                was_sound = not instance.servable.fault
                instance.servable.follow_models()
                self.listing.set_status(version, self._status_of(version))
                if was_sound and instance.servable.fault:
                    log.error("%r cannot serve: %s", self._name, instance.servable.fault)
                if was_sound == bool(instance.servable.fault):
                    self._neighbours.swapped(self._name)
        for version, failure in self._failures.items():
            if version in self.needs and model in self.needs[version].models:
                self._failures[version] = failure._replace(retry_at=0)

    async def drained(self, timeout: float) -> None:
        if self._draining:
            await asyncio.wait(self._draining, timeout=timeout)

    def _storage_for(self, entry: Entry) -> Storage:
        location, opened = entry.settings.base_path, self._storage
        if opened is None or opened[0] != location:
            opened = self._storage = location, open_storage(location, self._cache_dir)
        return opened[1]

    def _plan(self, found: Found, due: Collection[int], changing: Collection[int] = ()) -> Load | Retire | None:
        serving = {version: instance.recipe for version, instance in self.listing.instances.items()}
        failed = {version: failure.recipe for version, failure in self._failures.items() if version not in due}
        return next_step(found.entry, found.sources, serving, failed, changing)

    def _must_settle(self, step: Load | Retire | None) -> bool:
        """New files must. So must a retirement, since a folder that is being replaced is missing for a moment."""
        current = self.listing.instances.get(step.version) if step else None
        if isinstance(step, Load):
            return current is None or current.recipe.source != step.recipe.source
        return step is not None and self.entry is not None

    async def _load(self, step: Load, entry: Entry | None) -> Instance | None:
        """`entry` is the one that the step was planned from."""
        (version, recipe), started = step, time.monotonic()
        self.listing.set_status(version, self._status_of(version))

        if recipe.source.changed_data and version not in self._failures:
            log.info("Starting %r again, since %r has changed", self._name, recipe.source.changed_data[0][0])

        async def provide(needs: Needs) -> None:
            self.needs[version] = needs
            await self._neighbours.provide(self._name, needs)

        current = self.listing.instances.get(version)
        named, data_files = self._named_files.get(recipe.source.main, []), current.data_files if current else None
        try:
            loading = self._loader.load(Attempt(self._storage_for(recipe.entry), recipe, provide, named, data_files))
            is_code = not is_model_file(recipe.source.main)
            may_hang = is_code and self._loader.tries_first
            servable, verification, data_files = await (
                self._while_wanted(step, entry, loading) if may_hang else loading
            )
            description = await off_loop(servable.describe)
            # A file that was written to meanwhile may have been read half old and half new.
            # Code was read in one moment, and may write files of its own as it starts.
            if not is_code and await self._files_have_changed(step, entry):
                await servable.close()
                raise LoadError("its files changed while they were being read")
        except NamesOtherFiles as news:
            self._named_files[recipe.source.main], self._last_search = news.names, LastSearch()
            raise _Superseded from None
        except LoadError as error:
            self._record_failure(version, recipe, error.detached())
            return None
        self._failures.pop(version, None)
        recipe = recipe._replace(source=recipe.source._replace(changed_data=()))
        instance = Instance(version, recipe, servable, self.listing.counters[version], verification, data_files)
        if version in self.needs:
            self.needs[instance] = self.needs.pop(version)
        self._swap(version, instance)
        self.listing.set_status(version, self._status_of(version))
        log_load(instance, description, time.monotonic() - started)
        return instance

    async def _while_wanted(self, step: Load, entry: Entry | None, loading: Awaitable[Loaded]) -> Loaded:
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

    async def _files_have_changed(self, step: Load, entry: Entry | None) -> bool:
        """Changed data does not count, since the code that is starting may be what writes it."""
        found = await off_loop(lambda: self.survey(entry))
        return isinstance(found, Found) and not step.recipe.source.has_files_of(found.sources.get(step.version))

    def _retire(self, step: Retire) -> None:
        self._swap(step.version, None)
        self.listing.set_status(step.version, Status(State.UNLOADING))
        log.info("Retired %r version %d", self._name, step.version)

    def _swap(self, version: int, instance: Instance | None) -> None:
        if displaced := self.listing.publish(version, instance):
            task = asyncio.create_task(self._free(version, displaced))
            self._draining.add(task)
            task.add_done_callback(self._draining.discard)
        self._neighbours.swapped(self._name)

    async def _free(self, version: int, instance: Instance) -> None:
        await instance.free()
        if self.needs.pop(instance, None):
            self._neighbours.needs_changed()
        if self.listing.statuses[version].state is State.UNLOADING:
            self.listing.set_status(version, Status(State.END))

    def _status_of(self, version: int) -> Status:
        failure = self._failures.get(version)
        instance = self.listing.instances.get(version)
        if instance and instance.servable.fault:
            return Status(State.LOADING, instance.servable.fault)
        reason = failure.reason if failure else None
        if instance is None:
            return Status(State.LOADING, reason)
        return Status(State.AVAILABLE, reason, instance.verification.warning if instance.verification else None)

    def _record_failure(self, version: int, recipe: Recipe, reason: LoadError) -> None:
        self.listing.counters[NO_VERSION].events["load_failure", None] += 1
        last = self._failures.get(version)
        again = last is not None and recipe.same_as(last.recipe)
        back_off = min(2 * last.back_off, _LONGEST_RETRY_SECONDS) if last and again else _FIRST_RETRY_SECONDS
        self._failures[version] = Failure(recipe, reason, back_off, time.monotonic() + back_off)
        self.listing.set_status(version, self._status_of(version))
        # A file that is still being copied fails in the same words each time, with other sizes.
        if last is None or re.sub(r"\d+", "", str(last.reason)) != re.sub(r"\d+", "", str(reason)):
            keeps = "; what was loaded before keeps serving" if self.listing.instances else ""
            log.error(
                "Cannot load %r version %d%s: %s", self._name, version, keeps, f"{reason}\n{reason.details}".rstrip()
            )

    def _forget_failures(self, found: Found) -> None:
        """Those that would not be tried again: the version is gone or superseded, or its change was taken back."""
        for version in list(self._failures):
            step = self._plan(found, due=[version])
            if not isinstance(step, Load) or step.version != version:
                del self._failures[version]
                self.listing.set_status(
                    version, self._status_of(version) if version in self.listing.instances else Status(State.END)
                )
                if self.needs.pop(version, None):
                    self._neighbours.needs_changed()

    def _end_abandoned_loads(self) -> None:
        for version in self.listing.statuses.keys() - self.listing.instances.keys() - self._failures.keys():
            if self.listing.statuses[version].state is State.LOADING:
                self.listing.set_status(version, Status(State.END))

    def _report_warnings(self, warnings: tuple[str, ...]) -> None:
        for warning in warnings:
            if warning not in self.listing.warnings:
                log.warning("%r: %s", self._name, warning)
        self.listing.warnings = warnings

    def _report_fault(self, entry: Entry | None, fault: str | None) -> None:
        # Each attempt to reach a bucket fails with its own times and ids in the text, so only the first is logged.
        if fault and not self.listing.fault:
            keeps = "; what is loaded keeps serving" if self.listing.instances else ""
            log.error("Cannot find the files of %r%s: %s", self._name, keeps, fault)
        self.listing.set_fault(
            StorageError("\n".join(filter(None, [entry.fault if entry else None, fault]))) if fault else None
        )
