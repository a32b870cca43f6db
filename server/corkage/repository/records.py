"""What is served under each name, as plain values that the repository publishes and serving processes read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.errors import (
    CorkageError,
    InvalidRequest,
    LoadError,
    NotFound,
    NotLoaded,
    printable,
    short_repr,
    suggestion,
)
from corkage.servables.descriptions import ServableInfo
from corkage.telemetry.counters import ServableKind
from corkage.verification.verdicts import Verification


class LoadedVersion(NamedTuple):
    """One version of a model, as it was loaded once. Loading it again makes another."""

    # The same id names its replica in every serving process.
    id: int
    version: int
    settings: ModelSettings
    info: ServableInfo
    verification: Verification | None
    # A graph has an error while a model that it uses is gone or no longer fits.
    error: LoadError | None = None

    @property
    def warnings(self) -> list[str]:
        of_verification = self.verification.warning if self.verification else None
        return [printable(warning) for warning in (*self.info.warnings, of_verification) if warning]


class State(StrEnum):
    LOADING = "LOADING"
    AVAILABLE = "AVAILABLE"
    UNLOADING = "UNLOADING"
    END = "END"


class Status(NamedTuple):
    """A version as OVMS's status route shows it."""

    state: State
    # This is why the last load failed. A version stays AVAILABLE when a load that should have replaced it fails.
    failure: LoadError | None = None
    warning: str | None = None

    @property
    def message(self) -> str:
        return str(self.failure or "") or (f"Warning: {printable(self.warning)}" if self.warning else "")


@dataclass(frozen=True)
class ModelRecord:
    """Everything about one name at one moment. A removed model keeps its record, with its versions at END."""

    versions: Mapping[int, LoadedVersion] = field(default_factory=dict)
    statuses: Mapping[int, Status] = field(default_factory=dict)
    # This has every version that was ever served, the latest last, so that metrics can show retired ones.
    kinds: Mapping[int, ServableKind] = field(default_factory=dict)
    # This error belongs to no version in particular, as when storage cannot be reached.
    error: LoadError | None = None
    # These name files, folders and keys that have no effect.
    warnings: tuple[str, ...] = ()
    is_desired: bool = False
    load_failures: int = 0

    @cached_property
    def default(self) -> LoadedVersion | None:
        return self.versions[max(self.versions)] if self.versions else None

    def failures(self) -> list[LoadError]:
        return [reason for reason in (self.error, *(status.failure for status in self.statuses.values())) if reason]


Records = Mapping[str, ModelRecord]


def all_failures(records: Records) -> list[tuple[str, LoadError]]:
    return [(name, failure) for name, record in records.items() for failure in record.failures()]


def find_version(records: Records, name: str, version: str = "") -> LoadedVersion:
    """The version that answers to a name and a version as a client wrote them. Raises an error that says why not."""
    record = records.get(name)
    if record is None:
        desired = [known for known, other in records.items() if other.is_desired]
        raise NotFound(f"Model with requested name is not found - {short_repr(name)}{suggestion(name, desired[:200])}")
    number = _version_number(version) if version else 0
    loaded = record.versions.get(number) if number else record.default
    if loaded is None:
        raise _unavailable(name, record, number)
    if loaded.error:
        raise NotLoaded(f"Pipeline is not loaded yet - {name!r} has lost a model: {loaded.error}")
    return loaded


def _version_number(version: str) -> int:
    if not (version.isascii() and version.isdigit() and len(version) < 20):
        raise InvalidRequest(f"Invalid model version - Expected: a number; Actual: {short_repr(version)}")
    return int(version)


def _unavailable(name: str, record: ModelRecord, number: int) -> CorkageError:
    statuses = [status for version, status in sorted(record.statuses.items()) if number in (0, version)]
    loading = [status for status in statuses if status.state is State.LOADING]
    if loading or (record.is_desired and not record.statuses and not record.error):
        reason = f"failed to load: {loading[-1].failure}" if loading and loading[-1].failure else "is loading"
        return NotLoaded(f"Model with requested version is not loaded yet - {name!r} {reason}")
    problem = "is retired" if number and statuses else "is not found"
    serves = ", ".join(map(str, sorted(record.versions)))
    detail = f"serves version {serves}" if serves else f"serves no version: {record.error or 'it was unloaded'}"
    return NotFound(f"Model with requested version {problem} - {name!r} {detail}")
