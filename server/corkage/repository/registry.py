"""What is being served right now, and leases on it. Used only from the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

from corkage.config.model_settings import ModelSettings
from corkage.errors import CorkageError, InvalidRequest, LoadError, NotFound, NotLoaded, short_repr, suggestion
from corkage.repository.data_files import DataFiles
from corkage.repository.plan import VersionSpec
from corkage.runtime.process import return_freed_memory
from corkage.runtime.threads import run_blocking
from corkage.servables.interface import Servable
from corkage.telemetry.counters import Counters, ServableKind
from corkage.verification.verdicts import Verification


class LoadedVersion:
    """One loaded version. `with instance:` keeps it from being closed."""

    def __init__(
        self,
        version: int,
        spec: VersionSpec,
        servable: Servable,
        counters: Counters,
        verification: Verification | None,
        data_files: DataFiles | None = None,
    ) -> None:
        self.counters, self.verification, self.data_files = counters, verification, data_files
        servable.count_into(counters)
        self.version, self.spec, self.servable = str(version), spec, servable
        self._leases = 0
        self._unused: asyncio.Event | None = None
        # While it is the one that serves its version.
        self.capacity: dict[str, int] = {}
        counters.sources.add(self)

    def gauges(self) -> dict[str, int]:
        return {"in_progress": self._leases, **self.capacity}

    @property
    def settings(self) -> ModelSettings:
        return self.spec.entry.settings

    @property
    def warnings(self) -> list[str]:
        return [*self.servable.warnings, *filter(None, [self.verification and self.verification.warning])]

    def __enter__(self) -> Self:
        self._leases += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._leases -= 1
        if self._unused and not self._leases:
            self._unused.set()

    async def free(self) -> None:
        """Waits for the last lease to end."""

        def drop() -> None:
            # Dropping the last reference runs the engine's destructors, which is no work for the event loop.
            del self.servable
            return_freed_memory()

        if self._leases:
            self._unused = asyncio.Event()
            await self._unused.wait()
        await self.close()
        await run_blocking(drop)

    async def close(self) -> None:
        await self.servable.close()
        if self.data_files:
            self.data_files.close()


class State(StrEnum):
    LOADING = "LOADING"
    AVAILABLE = "AVAILABLE"
    UNLOADING = "UNLOADING"
    END = "END"


class Status(NamedTuple):
    state: State
    # Why the last load failed. An AVAILABLE version has one if its replacement did.
    failure: LoadError | None = None
    warning: str | None = None

    @property
    def message(self) -> str:
        return str(self.failure or "") or (f"Warning: {self.warning}" if self.warning else "")


@dataclass
class ModelRecord:
    """One name. It stays after the model is removed, with its versions at END."""

    instances: dict[int, LoadedVersion] = field(default_factory=dict)
    default: LoadedVersion | None = None
    statuses: dict[int, Status] = field(default_factory=dict)
    counters: defaultdict[int, Counters] = field(default_factory=lambda: defaultdict(Counters))
    # Of every version that has been served, the latest last.
    kinds: dict[int, ServableKind] = field(default_factory=dict)
    # A fault of no version in particular, such as unreachable storage.
    error: LoadError | None = None
    # About files, folders and keys that have no effect.
    warnings: tuple[str, ...] = ()
    wanted: bool = False
    on_change: Callable[[], None] = lambda: None

    def set_status(self, version: int, status: Status) -> None:
        self.statuses[version] = status
        self.on_change()

    def set_error(self, error: LoadError | None) -> None:
        self.error = error
        self.on_change()

    def set_wanted(self, wanted: bool) -> None:
        if wanted != self.wanted:
            self.wanted = wanted
            self.on_change()

    def publish(self, version: int, instance: LoadedVersion | None) -> LoadedVersion | None:
        """Swaps a version in or out, and returns the instance that it displaces."""
        displaced = self.instances.pop(version, None)
        if displaced:
            displaced.capacity = {}
        if instance:
            servable, self.instances[version] = instance.servable, instance
            instance.capacity = {"slots": servable.slots, "streams": servable.engine_streams}
            self.kinds.pop(version, None)
            self.kinds[version] = servable.kind
        self.default = self.instances[max(self.instances)] if self.instances else None
        return displaced

    def failures(self) -> list[LoadError]:
        return [reason for reason in (self.error, *(status.failure for status in self.statuses.values())) if reason]


class ModelRegistry:
    def __init__(self) -> None:
        self.records: dict[str, ModelRecord] = {}
        # For whoever mirrors it. Every swap is followed by a new status.
        self.changed = asyncio.Event()

    def failures(self) -> list[tuple[str, LoadError]]:
        return [(name, each) for name, record in self.records.items() for each in record.failures()]

    def lease(self, name: str, version: str = "") -> LoadedVersion:
        """Enter the result before the next `await`."""
        record = self.records.get(name)
        if record is None:
            wanted = [known for known, other in self.records.items() if other.wanted]
            raise NotFound(
                f"Model with requested name is not found - {short_repr(name)}{suggestion(name, wanted[:200])}"
            )
        number = _version_number(version) if version else 0
        instance = record.instances.get(number) if number else record.default
        if instance is None:
            raise _why_not(name, record, number)
        if instance.servable.error:
            raise NotLoaded(f"Pipeline is not loaded yet - {name!r} has lost a model: {instance.servable.error}")
        return instance


def _version_number(version: str) -> int:
    if not (version.isascii() and version.isdigit() and len(version) < 20):
        raise InvalidRequest(f"Invalid model version - Expected: a number; Actual: {short_repr(version)}")
    return int(version)


def _why_not(name: str, record: ModelRecord, number: int) -> CorkageError:
    statuses = [status for version, status in sorted(record.statuses.items()) if number in (0, version)]
    loading = [status for status in statuses if status.state is State.LOADING]
    if loading or (record.wanted and not record.statuses and not record.error):
        reason = f"failed to load: {loading[-1].failure}" if loading and loading[-1].failure else "is loading"
        return NotLoaded(f"Model with requested version is not loaded yet - {name!r} {reason}")
    problem = "is retired" if number and statuses else "is not found"
    serves = ", ".join(map(str, sorted(record.instances)))
    detail = f"serves version {serves}" if serves else f"serves no version: {record.error or 'it was unloaded'}"
    return NotFound(f"Model with requested version {problem} - {name!r} {detail}")
