"""What one name serves, what has failed, and the routes in force. Its reconciler edits it, and it does no I/O."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.kind_settings import CommonSettings
from corkage.errors import LoadError
from corkage.lifecycle.dependencies import GraphDependencies
from corkage.lifecycle.plan import VersionSpec
from corkage.lifecycle.port_changes import Interface, InterfaceWatch
from corkage.runtime.back_off import BackOff
from corkage.serving.records import LoadedVersion, ModelRecord, State, Status
from corkage.serving.routing import Routes, named_versions, next_routes
from corkage.telemetry.counters import ServableKind
from corkage.verification.spot_tally import SpotTally

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 300


class Failure(NamedTuple):
    spec: VersionSpec
    reason: LoadError
    back_off: BackOff


class Served(NamedTuple):
    """A version that clients may call."""

    spec: VersionSpec
    # This is None while the model sleeps, unless the version has been loaded from this spec before.
    loaded: LoadedVersion | None
    dependencies: GraphDependencies | None
    # A check has found a quicker way to run it, or that its answers are wrong.
    superseded_as: Literal["slow", "wrong"] | None = None

    @property
    def is_resident(self) -> bool:
        return bool(self.loaded and self.loaded.is_resident)

    def asleep(self) -> "Served":
        return self._replace(loaded=self.loaded and self.loaded._replace(is_resident=False), superseded_as=None)


class VersionTable:
    def __init__(self, name: str) -> None:
        self._name = name
        self.served: dict[int, Served] = {}
        self.failures: dict[int, Failure] = {}
        # These are the states of the versions that are not served.
        self.states: dict[int, State] = {}
        self._kinds: dict[int, ServableKind] = {}
        self.events: Counter[str] = Counter()
        self.spot_checks: dict[int, SpotTally] = {}
        self.storage_error: LoadError | None = None
        self.warnings: tuple[str, ...] = ()

        self._is_desired = False
        # These are the last settings that had no error.
        self.settings: CommonSettings | None = None
        self._routes, self._interfaces = Routes(), InterfaceWatch()
        # A sleeping model accepts new routes without loading their versions. It goes back to these if one fails.
        self._fallback: Routes | None = None
        self._selected: Collection[int] = ()
        self._is_settled = False
        self._routing_error: LoadError | None = None

    @property
    def is_resident(self) -> bool:
        return any(each.is_resident for each in self.served.values())

    def serving(self, load_id: int) -> Served | None:
        resident = (each for each in self.served.values() if each.is_resident)
        return next((each for each in resident if each.loaded and each.loaded.id == load_id), None)

    def desire(self, entry: ModelEntry | None) -> None:
        """Labels and weights apply at once if they can. What the policy selects is known only after a scan."""
        self._is_desired, self._selected, self._is_settled = entry is not None, (), False
        if entry is None:
            self.settings, self._interfaces = None, InterfaceWatch()
        elif not entry.error:
            self.settings = entry.settings
        self._reroute()

    def select(self, versions: Collection[int], *, is_settled: bool) -> None:
        self._selected, self._is_settled = versions, is_settled
        self._reroute()

    def put(self, version: int, served: Served) -> None:
        self.served[version] = served
        self.states.pop(version, None)
        if served.loaded:
            self._kinds.pop(version, None)
            self._kinds[version] = served.loaded.info.kind
        self._reroute()

    def remove(self, version: int, state: State) -> None:
        self.served.pop(version, None)
        self.states[version] = state
        self._reroute()

    def kept(self) -> set[int]:
        """The versions that the settings name, and those of older routes that are or may again be in force."""
        named = named_versions(self.settings) if self.settings else set()
        older = self._fallback.versions if self._fallback else set()
        return named | older | (set() if named.issubset(self.served) else self._routes.versions)

    def due_for_retry(self) -> set[int]:
        return {version for version, failure in self.failures.items() if not failure.back_off.seconds_left}

    def retry_soon(self) -> None:
        for failure in self.failures.values():
            failure.back_off.until = 0

    def fail(self, version: int, spec: VersionSpec, reason: LoadError, last_good: Served | None) -> None:
        """A version that is not in memory goes back to `last_good`, or is withdrawn."""
        self.events["load_failures"] += 1
        last = self.failures.get(version)
        back_off = last.back_off if last and spec.same_as(last.spec) else BackOff(_LONGEST_RETRY_SECONDS)
        back_off.note_failure()
        self.failures[version] = Failure(spec, reason, back_off)
        if version not in self.served or not self.served[version].is_resident:
            if last_good:
                self.put(version, last_good)
            else:
                self.remove(version, State.LOADING)
        # A file that is still being copied fails in the same words each time, with other sizes.
        if last is None or re.sub(r"\d+", "", str(last.reason)) != re.sub(r"\d+", "", str(reason)):
            is_disproved = version in self.served and self.served[version].superseded_as == "wrong"
            keeps = "; what was loaded before keeps serving" * bool(
                (self.is_resident or last_good) and not is_disproved
            )
            text = f"{reason}\n{reason.details}".rstrip()
            log.error("Cannot load %r version %d%s: %s", self._name, version, keeps, text)

    def _reroute(self) -> None:
        if not self.settings:
            self._routes, self._routing_error, self._fallback = self._routes if self.served else Routes(), None, None
            return
        if self._fallback and not self._routes.versions.issubset(self.served):
            self._routes, self._fallback = self._fallback, None
        before = self._routes
        self._routes = next_routes(self.settings, self.served, self._selected, before, is_settled=self._is_settled)
        if all(each in self.served and self.served[each].loaded for each in named_versions(self.settings)):
            self._fallback = None
        elif before.default and before.source != self._routes.source:
            self._fallback = self._fallback or before
        problem = self._routing_problem(self.settings)
        if not problem:
            self._routing_error = None
        elif self._is_settled and problem != str(self._routing_error):
            self._routing_error = LoadError(problem)
            log.error("%r: %s", self._name, problem)

    def _routing_problem(self, settings: CommonSettings) -> str | None:
        if missing := named_versions(settings) - self.served.keys():
            version = min(missing)
            key = "version_labels" if version in settings.version_labels.values() else "routing"
            is_old = self._routes.source != (settings.version_labels, settings.routing)
            return (
                f"{key} names version {version}, which {'failed to load' if version in self.failures else 'is missing'}"
                f"; {'the earlier labels and routing stay in force' if is_old else 'the rest applies as far as it can'}"
            )
        if not settings.routing.weights and self.served.keys() == {settings.routing.shadow}:
            return f"routing makes version {settings.routing.shadow} the shadow, and there is no other to answer"
        return None

    def record(self) -> ModelRecord:
        loaded = {version: each.loaded for version, each in self.served.items() if each.loaded}
        known = {version: Interface(version, self.served[version].spec, each.info) for version, each in loaded.items()}
        warnings = self._interfaces.warnings(known, self._routes)
        if (shadow := loaded.get(self._routes.shadow or 0)) and not shadow.can_be_shadow:
            warnings[shadow.version] = "it gets no copies as a shadow, since generated answers cannot be compared"
        findings = {version: tally.last_finding for version, tally in self.spot_checks.items()}
        versions = {
            version: each._replace(routing_warning=warnings.get(version), live_finding=findings.get(version))
            for version, each in loaded.items()
        }
        return ModelRecord(
            versions=versions,
            undescribed=frozenset(self.served.keys() - versions),
            statuses={each: self._status(each, versions.get(each)) for each in (*self.states, *self.served)},
            routes=self._routes,
            kinds=dict(self._kinds),
            error=self.storage_error or self._routing_error,
            warnings=self.warnings,
            is_desired=self._is_desired,
            may_sleep=bool(self.settings and self.settings.may_sleep),
            most_waiting=self.settings.max_queue_size if self.settings else 0,
            events=self.events.copy(),
            spot_checks=dict(self.spot_checks),
        )

    def _status(self, version: int, loaded: LoadedVersion | None) -> Status:
        reason = self.failures[version].reason if version in self.failures else None
        if version in self.served:
            return Status(State.AVAILABLE, reason, loaded.status_warning if loaded else None)
        return Status(self.states[version], reason if self.states[version] is State.LOADING else None)
