"""Decides the next step from what a model serves towards its desired state. It uses no storage, clock or engine."""

from collections.abc import Collection, Mapping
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


class Load(NamedTuple):
    """The step of loading a version, or of reloading it from a new spec."""

    version: int
    spec: VersionSpec


class Retire(NamedTuple):
    """The step of taking a version out of service."""

    version: int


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


def next_step(
    entry: ModelEntry | None,
    found: Mapping[int, VersionFiles],
    serving: Serving,
    failed: Mapping[int, VersionSpec],
    still_changing: Collection[int] = (),
    kept: Collection[int] = (),
) -> Load | Retire | None:
    """The next step, or None if there is none for now. The versions in `kept` are served whatever the policy says.

    Loads come before retirements, and a failed load never removes a version that is serving.
    """
    if entry is None:
        return Retire(min(serving)) if serving else None
    specs = {version: VersionSpec(entry, source) for version, source in found.items()}
    loadable = [version for version, spec in specs.items() if not spec.same_as(failed.get(version))]
    selected = selected_versions(entry, found, serving, failed)
    # The version that most callers wait for loads first, and the shadow last.
    routing = entry.settings.routing
    wanted = sorted({*selected, *kept}, key=lambda v: (v == routing.shadow, -routing.weights.get(v, 0), -v))

    outdated = [v for v in wanted if v in loadable and not specs[v].same_as(serving.get(v))]
    has_no_successor = outdated or entry.error or (not selected and entry.settings.model_version_policy.select(found))
    # For as long as a version cannot retire, those who call it have to be answered.
    awaited = [v for v, spec in serving.items() if spec is None and v in loadable] if has_no_successor else []
    for version in (*outdated, *awaited):
        if version not in still_changing:
            return Load(version, specs[version])
    unwanted = serving.keys() - wanted
    return Retire(min(unwanted)) if unwanted and not has_no_successor else None
