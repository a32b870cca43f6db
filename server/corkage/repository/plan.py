"""Decides the next step from what a model serves towards its desired state. It uses no storage, clock or engine."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.repository.storage.interface import VersionFiles


class VersionSpec(NamedTuple):
    """Everything that a loaded version is made from: its entry and its files."""

    entry: ModelEntry
    source: VersionFiles

    def same_as(self, other: "VersionSpec | None") -> bool:
        """Whether both specs give the same loaded version. The version policy is ignored: it only selects versions."""
        if other is None or self.source != other.source or self.entry.error != other.entry.error:
            return False
        if self.entry.triton != other.entry.triton:
            return False
        if self.entry.pipeline is not other.entry.pipeline and self.entry.pipeline != other.entry.pipeline:
            return False
        ours, theirs = self.entry.settings, other.entry.settings
        if ours is theirs:
            return True
        return theirs == ours.model_copy(update={"model_version_policy": theirs.model_version_policy})


class Load(NamedTuple):
    """The step of loading a version, or of reloading it from a new spec."""

    version: int
    spec: VersionSpec


class Retire(NamedTuple):
    """The step of taking a version out of service."""

    version: int


def next_step(
    entry: ModelEntry | None,
    found: Mapping[int, VersionFiles],
    serving: Mapping[int, VersionSpec],
    failed: Mapping[int, VersionSpec],
    still_changing: Collection[int] = (),
) -> Load | Retire | None:
    """The next step, or None if there is none for now.

    Loads come before retirements, and a failed load never removes a version that is serving.
    """
    if entry is None:
        return Retire(min(serving)) if serving else None
    policy = entry.settings.model_version_policy
    specs = {version: VersionSpec(entry, source) for version, source in found.items()}
    broken = {version for version, spec in specs.items() if spec.same_as(failed.get(version))}
    # An older version stands in for one that failed, unless an earlier load of the failed one is still serving.
    chosen = policy.select(version for version in found if version not in broken or version in serving)

    outdated = [v for v in chosen if v not in broken and not specs[v].same_as(serving.get(v))]
    for version in outdated:
        if version not in still_changing:
            return Load(version, specs[version])
    if outdated or entry.error or (not chosen and policy.select(found)):
        return None
    unwanted = serving.keys() - chosen
    return Retire(min(unwanted)) if unwanted else None
