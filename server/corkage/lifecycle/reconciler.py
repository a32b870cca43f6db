"""Takes one model through the steps of its plan, in passes that polls, reloads and callers ask for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Literal

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.formats.discovery import ModelScan
from corkage.lifecycle.applier import Applier
from corkage.lifecycle.hub_source import HubSource
from corkage.lifecycle.loader import Loader
from corkage.lifecycle.plan import Free, Load, Restore, Retire, Situation, Step, next_step, selected_versions
from corkage.lifecycle.scanner import ScanResult
from corkage.runtime.threads import run_blocking
from corkage.serving.records import Records, State
from corkage.storage.interface import StorageError

log = logging.getLogger(__name__)

# A reload waits this long for the requests of old versions, so that it can usually report them as gone.
_DRAIN_WAIT_SECONDS = 2


class ModelReconciler:
    """Brings one name to its `entry`, in a task of its own, so that a slow load or an outage delays no other model.

    It calls `on_change` whenever its table, its dependencies or what it is doing have changed.
    """

    def __init__(
        self, name: str, loader: Loader, server: ServerSettings, records: Records, on_change: Callable[[str], None]
    ) -> None:
        self.name, self.applier = name, Applier(name, loader, server, records, partial(on_change, name))
        self.scanner, self.table = self.applier.scanner, self.applier.table
        self._hub = HubSource(server)
        self.entry: ModelEntry | None = None
        self.is_awake = True
        self._task: asyncio.Task[None] | None = None
        self._next_pass: Callable[[], Awaitable[bool]] | None = None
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
        """The steps that this leads to need no storage, so they do not wait for a pass, which may hang on a bucket."""
        self.is_awake = False
        while isinstance(step := next_step(self._situation(ModelScan(self.entry, {}))), Free):
            self.applier.free(step)
            self._settled = self._settled if step.stays_offered else None
        self.applier.changed()

    async def supersede(self, load_id: int, reason: Literal["slow", "wrong"], settle_seconds: float) -> None:
        """Loads a version again beside itself, in the way that its checks now lead to, and waits for that."""
        if (served := self.table.serving(load_id)) and served.loaded:
            self.table.put(served.loaded.version, served._replace(superseded_as=reason))
            self.request(settle_seconds=settle_seconds, is_wake=True)
            await self.tried()

    @property
    def is_irreplaceable(self) -> bool:
        """Whether a version that is in memory has no copy of its files, and so might not load again."""
        copied = self.applier.last_good.by_version
        return any(each.is_resident and version not in copied for version, each in self.table.served.items())

    @property
    def may_bring_models(self) -> bool:
        """Until a change has been read, it may turn out to be a graph with a subconfig."""
        return self.is_changing and not self.applier.has_read_subconfig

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
        if self.applier.draining:
            await asyncio.wait(self.applier.draining, timeout=_DRAIN_WAIT_SECONDS)

    async def close(self) -> None:
        self.applier.changed = lambda: None
        if task := self._task:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        await self.applier.close()

    async def _run(self) -> None:
        try:
            while take_steps := self._next_pass:
                self._next_pass = None
                if not await take_steps():
                    self._next_pass = self._next_pass or take_steps
                self.applier.has_read_subconfig = False
        finally:
            self._task, self.is_changing = None, False
            self.applier.changed()

    async def _take_steps(self, force: bool, settle_seconds: float, is_wake: bool) -> bool:
        """Gives False if the pass has to be repeated, since its scan has turned out to be out of date."""
        entry, table = self.entry, self.table
        due = set(table.failures) if force else self._due_for_retry()
        if is_wake:
            # Callers do not wait for another try at files that have failed, if there are good ones to answer with.
            due -= table.served.keys() & self.applier.last_good.by_version.keys()
        found = await self._hub.fetch(entry, force=force) or await self._scan(entry, force=force, only_known=is_wake)
        changing: set[int] = set()
        if isinstance(found, ModelScan) and (step := next_step(self._situation(found, due))):
            self.is_changing = True
            if settle_seconds and self._must_settle(step):
                await asyncio.sleep(settle_seconds)
                before, found = found.sources, await self._scan(entry, force=False, only_known=is_wake)
                if isinstance(found, ModelScan):
                    changing = {version for version, files in found.sources.items() if files != before.get(version)}

        self._report(entry, found)
        self._settled = None
        if isinstance(found, StorageError):
            # An earlier download may answer those who have called a sleeping model during an outage.
            is_settled = all(each.is_resident and not each.superseded_as for each in table.served.values())
            if self._last_scan and self.is_awake and not is_settled:
                return bool(await self._follow_plan(*self._last_scan, due, changing, is_outage=True))
            return True
        self._last_scan = entry, found
        if (final := await self._follow_plan(entry, found, due, changing, force=force)) and not changing:
            self._forget_abandoned_loads(final)
            await self.applier.forget_retired_versions(is_awake=self.is_awake)
            self._settled = entry, final
        return bool(final)

    async def _scan(self, entry: ModelEntry | None, *, force: bool, only_known: bool) -> ScanResult:
        found = await run_blocking(lambda: self.scanner.scan(entry, force=force))
        if not (only_known and isinstance(found, ModelScan) and self._last_scan and self._last_scan[0] is entry):
            return found
        known = {version: files for version, files in found.sources.items() if version in self._last_scan[1].sources}
        return found._replace(sources=known or found.sources)

    async def _follow_plan(
        self,
        entry: ModelEntry | None,
        found: ModelScan,
        due: set[int],
        changing: Collection[int],
        *,
        force: bool = False,
        is_outage: bool = False,
    ) -> ModelScan | None:
        """Gives the scan as it is now that changed data has been read, or None if it is out of date."""
        applier, table = self.applier, self.table
        while True:
            await applier.last_good.copy_new_loads(table, entry, found)
            now = self._situation(found, due)._replace(still_changing=changing, is_outage=is_outage)
            step = next_step(now)
            # An entry that has been replaced meanwhile has no say in the routes.
            if found.entry and not found.entry.error and entry is self.entry and not isinstance(step, Restore):
                selected = selected_versions(found.entry, found.sources, now.serving, now.failed)
                table.select(selected, is_settled=not step and not changing)
            match step:
                case None:
                    return found
                case Free():
                    applier.free(step)
                case Restore():
                    await applier.restore(step)
                case Retire(version):
                    due.discard(version)
                    applier.retire(step)
                case Load(version):
                    due.discard(version)
                    if not await applier.load(step, entry, lambda: self.entry is not entry, force=force):
                        return None
                    if version not in table.failures and step.spec.source == found.sources.get(version):
                        found = found._replace(sources=found.sources | {version: table.served[version].spec.source})

    def _due_for_retry(self) -> set[int]:
        """Only a call tells whether a sleeping model loads now."""
        return self.table.due_for_retry() if self.is_awake else set()

    def _situation(self, found: ModelScan, due: Collection[int] = ()) -> Situation:
        served, failures = self.table.served, self.table.failures
        return Situation(
            found.entry,
            found.sources,
            offered={version: each.spec for version, each in served.items()},
            failed={version: failure.spec for version, failure in failures.items() if version not in due},
            kept=self.table.kept(),
            is_awake=self.is_awake,
            not_in_memory=[version for version, each in served.items() if not each.is_resident],
            last_good=self.applier.last_good.specs(),
            superseded=[version for version, each in served.items() if each.superseded_as],
            disproved=[version for version, each in served.items() if each.superseded_as == "wrong"],
        )

    def _must_settle(self, step: Step) -> bool:
        """New files may still be being copied, and a folder that is being replaced is missing for a moment."""
        if isinstance(step, Load):
            served = self.table.served.get(step.version)
            return not served or served.spec.source != step.spec.source
        return isinstance(step, Retire) and self.entry is not None

    def _forget_abandoned_loads(self, found: ModelScan) -> None:
        """A load is not tried again once its version is gone or superseded, or its change has been taken back."""
        table = self.table
        for version in {*table.failures, *(each for each, state in table.states.items() if state is State.LOADING)}:
            step = next_step(self._situation(found, due=[version]))
            if not isinstance(step, Load) or step.version != version:
                self.applier.forget_attempt(version)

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
