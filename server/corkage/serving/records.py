"""What is served under each name, as plain values that the repository publishes and serving processes read.

A version is *offered* if clients may call it, and *resident* if it is also in memory. A model that may be freed and
has no resident version is *asleep*. An offered version that has never been loaded is *undescribed*.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.errors import LoadError, without_surrogates
from corkage.servables.descriptions import ServableInfo
from corkage.serving.routing import Routes
from corkage.telemetry.counters import ServableKind
from corkage.verification.ladders import Ladder, describe_ladder
from corkage.verification.spot_tally import SpotTally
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
    # These names and versions of a graph's models have to be loaded once before the graph's ports are known.
    undescribed_models: tuple[tuple[str, str], ...] = ()
    # A version of a sleeping model has no replica, and is kept for its metadata.
    is_resident: bool = True
    routing_warning: str | None = None
    # If it was freed and has been loaded again unchanged, this is the id that it had at first.
    earlier_id: int | None = None
    is_spot_checked: bool = False
    # A model with an accuracy has this once its quicker precisions have been tried.
    ladder: Ladder | None = None
    live_finding: str | None = None

    @property
    def first_id(self) -> int:
        return self.id if self.earlier_id is None else self.earlier_id

    @property
    def status_warning(self) -> str | None:
        return "; ".join(self._doubts) or None

    @property
    def warnings(self) -> list[str]:
        return list(map(without_surrogates, [*self.info.warnings, *self._doubts]))

    @property
    def _doubts(self) -> list[str]:
        of_answers = self.verification.warning if self.verification else None
        if self.live_finding and not of_answers:
            of_answers = f"a spot check has moved it to another way, since {self.live_finding}"
        return list(filter(None, [of_answers, self.routing_warning]))

    @property
    def accuracy(self) -> dict[str, Any] | None:
        return describe_ladder(self.settings.accuracy, self.ladder) if self.settings.accuracy else None

    @property
    def can_be_shadow(self) -> bool:
        is_generative = self.info.kind is ServableKind.TASK and not self.info.inputs
        return not (self.info.is_streaming or is_generative)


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
        return str(self.failure or "") or (f"Warning: {without_surrogates(self.warning)}" if self.warning else "")


@dataclass(frozen=True)
class ModelRecord:
    """Everything about one name at one moment. A removed model keeps its record, with its versions at END."""

    versions: Mapping[int, LoadedVersion] = field(default_factory=dict)
    # A sleeping model offers these versions too, but has never loaded them.
    undescribed: frozenset[int] = frozenset()
    statuses: Mapping[int, Status] = field(default_factory=dict)
    routes: Routes = field(default_factory=Routes)
    # This has every version that was ever loaded, the latest last, so that metrics can show retired ones.
    kinds: Mapping[int, ServableKind] = field(default_factory=dict)
    # This error belongs to no version in particular, as when storage cannot be reached.
    error: LoadError | None = None
    # These name files, folders and keys that have no effect.
    warnings: tuple[str, ...] = ()
    is_desired: bool = False
    # A client has unloaded it, and the config or the repository still lists it.
    was_unloaded: bool = False
    may_sleep: bool = False
    # This many callers may wait for the model to wake.
    most_waiting: int = 0
    # These count its loads, their failures, and the times that it was put to sleep.
    events: Counter[str] = field(default_factory=Counter)
    # These are by version.
    spot_checks: Mapping[int, SpotTally] = field(default_factory=dict)

    @cached_property
    def default(self) -> LoadedVersion | None:
        return self.versions.get(self.routes.default or 0)

    @cached_property
    def offered(self) -> list[int]:
        """The versions that clients may call."""
        return sorted({*self.versions, *self.undescribed})

    @property
    def resident(self) -> list[LoadedVersion]:
        return [loaded for loaded in self.versions.values() if loaded.is_resident]

    @property
    def spot_tallies(self) -> dict[int, SpotTally]:
        """With an empty one for each version whose first answer is still to be checked."""
        watched = (version for version, loaded in self.versions.items() if loaded.is_spot_checked)
        return {**dict.fromkeys(watched, SpotTally()), **self.spot_checks}

    @property
    def is_asleep(self) -> bool:
        return self.may_sleep and not self.resident

    @property
    def is_ready(self) -> bool:
        return not self.default.error if self.default else self.routes.default in self.undescribed

    @cached_property
    def has_left_no_trace(self) -> bool:
        """Whether it was removed before any version had loaded. Its name then counts as unknown."""
        if self.is_desired or self.was_unloaded or self.versions or self.kinds:
            return False
        return all(status.state is State.END for status in self.statuses.values())

    def failures(self) -> list[LoadError]:
        return [reason for reason in (self.error, *(status.failure for status in self.statuses.values())) if reason]


Records = Mapping[str, ModelRecord]


def all_failures(records: Records) -> list[tuple[str, LoadError]]:
    return [(name, failure) for name, record in records.items() for failure in record.failures()]
