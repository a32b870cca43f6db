"""Decides the next step from what a model serves towards its desired state. It uses no storage, clock or engine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.routing_settings import LOADING_SETTINGS, ROUTING_SETTINGS
from corkage.formats.format import VersionFiles


class VersionSpec(NamedTuple):
    """Everything that a loaded version is made from: its entry and its files."""

    entry: ModelEntry
    source: VersionFiles

    def same_as(self, other: "VersionSpec | None") -> bool:
        """Whether both specs give the same loaded version. Settings that say only which or when are ignored."""
        if other is None or self.source != other.source or self.entry.error != other.entry.error:
            return False
        if self.entry.triton != other.entry.triton:
            return False
        if self.entry.pipeline is not other.entry.pipeline and self.entry.pipeline != other.entry.pipeline:
            return False
        ours, theirs = self.entry.settings, other.entry.settings
        if ours is theirs:
            return True
        ignored = {key: getattr(theirs, key) for key in (*ROUTING_SETTINGS, *LOADING_SETTINGS)}
        return theirs == ours.model_copy(update=ignored)


@dataclass(frozen=True)
class Load:
    """Serve a version from this spec. While its model sleeps it is only offered to clients, and nothing is built."""

    version: int
    spec: VersionSpec
    in_memory: bool = True


@dataclass(frozen=True)
class Restore:
    """Serve or offer a version's last good files and settings again."""

    version: int
    in_memory: bool


@dataclass(frozen=True)
class Free:
    """Take a version out of memory, since its model sleeps or its answers are wrong."""

    version: int
    # Otherwise its files do not load, so there is nothing left to offer.
    stays_offered: bool


@dataclass(frozen=True)
class Retire:
    """Take a version out of service."""

    version: int


Step = Load | Restore | Free | Retire
# A version has None in place of its spec if its model has been woken and it is not in memory yet.
Serving = Mapping[int, VersionSpec | None]


def selected_versions(
    entry: ModelEntry, found: Mapping[int, VersionFiles], serving: Serving, failed: Mapping[int, VersionSpec]
) -> list[int]:
    """What the version policy selects. An older version stands in for one that failed and is not serving anyway."""
    return entry.settings.model_version_policy.select(
        version
        for version, source in found.items()
        if version != entry.settings.routing.shadow
        and (version in serving or not VersionSpec(entry, source).same_as(failed.get(version)))
    )


class Situation(NamedTuple):
    """All that the next step of one model depends on."""

    entry: ModelEntry | None
    found: Mapping[int, VersionFiles]
    offered: Mapping[int, VersionSpec]
    # These are not to be tried again for now.
    failed: Mapping[int, VersionSpec]
    still_changing: Collection[int] = ()
    # These are served whatever the policy says.
    kept: Collection[int] = ()
    is_awake: bool = True
    not_in_memory: Collection[int] = ()
    last_good: Mapping[int, VersionSpec] = {}
    # If so, storage cannot be reached, and `found` is what it last held.
    is_outage: bool = False
    # These are loaded again though nothing has changed, since a better way to run them is known by now.
    superseded: Collection[int] = ()
    # These are superseded because they have given a wrong answer, so they must not stay.
    disproved: Collection[int] = ()

    @property
    def serving(self) -> Serving:
        return {**self.offered, **dict.fromkeys(self.not_in_memory if self.is_awake else ())}


def next_step(now: Situation) -> Step | None:
    """The next step, or None if there is none for now.

    Loads come before retirements, and a failed load removes a version that is serving only if that is disproved.
    """
    if not now.is_awake and (in_memory := now.offered.keys() - set(now.not_in_memory)):
        return Free(version := min(in_memory), version in now.last_good or version not in now.failed)
    if now.disproved and (away := _step_away(now, min(now.disproved))):
        return away
    if now.is_outage and (back := _step_back(now)):
        return back
    if step := _step_forward(now, now.serving) or _step_back(now):
        return step
    # No step will load these, so they are withdrawn, and their callers get an error instead of waiting.
    hopeless = [each for each, spec in now.serving.items() if spec is None and each not in now.still_changing]
    return Retire(min(hopeless)) if hopeless else None


def _step_away(now: Situation, version: int) -> Load | Free | None:
    """What takes a disproved version out of service, unless the usual steps are about to."""
    serving, failed = now.offered[version], now.failed.get(version)
    if serving.same_as(failed):
        return Free(version, stays_offered=False)
    if not now.entry or (version in now.found and not VersionSpec(now.entry, now.found[version]).same_as(failed)):
        return None
    # What should have replaced it does not load, so it goes the next safe way with the settings that it has.
    return Load(version, serving)


def _step_back(now: Situation) -> Restore | None:
    """The return to a last good version that would not have been retired, had the model stayed in memory."""
    for version in sorted(now.last_good, reverse=True):
        if not now.serving.get(version):
            step = _step_forward(now, {**now.serving, version: now.last_good[version]})
            # While the model sleeps, it is enough that the version is on offer.
            if step != Retire(version) and (now.is_awake or step is None):
                return Restore(version, now.is_awake)
    return None


def _step_forward(now: Situation, serving: Serving) -> Load | Retire | None:
    entry, found, failed = now.entry, now.found, now.failed
    if entry is None:
        return Retire(min(serving)) if serving else None
    specs = {version: VersionSpec(entry, source) for version, source in found.items()}
    loadable = [version for version, spec in specs.items() if not spec.same_as(failed.get(version))]
    selected = selected_versions(entry, found, serving, failed)
    # The version that most callers wait for loads first, and the shadow last.
    routing = entry.settings.routing
    wanted = sorted({*selected, *now.kept}, key=lambda v: (v == routing.shadow, -routing.weights.get(v, 0), -v))

    outdated = [v for v in wanted if v in loadable and (v in now.superseded or not specs[v].same_as(serving.get(v)))]
    has_no_successor = outdated or entry.error or (not selected and entry.settings.model_version_policy.select(found))
    # For as long as a version cannot retire, those who call it have to be answered.
    awaited = [v for v, spec in serving.items() if spec is None and v in loadable] if has_no_successor else []
    for version in (*outdated, *awaited):
        if version not in now.still_changing:
            return Load(version, specs[version], now.is_awake)
    unwanted = serving.keys() - wanted
    return Retire(min(unwanted)) if unwanted and not has_no_successor else None
