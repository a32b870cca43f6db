"""The next step from what one model serves towards what it should. Pure: no storage, no clock, no engine."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from corkage.config.config_file import Entry
from corkage.repository.storage.interface import Source


class Recipe(NamedTuple):
    """Everything that an instance is made from."""

    entry: Entry
    source: Source

    def same_as(self, other: "Recipe | None") -> bool:
        """Whether both make the same instance. The version policy only chooses among instances."""
        if other is None or self.source != other.source or self.entry.fault != other.entry.fault:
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
    version: int
    recipe: Recipe


class Retire(NamedTuple):
    version: int


def next_step(
    entry: Entry | None,
    found: Mapping[int, Source],
    serving: Mapping[int, Recipe],
    failed: Mapping[int, Recipe],
    still_changing: Collection[int] = (),
) -> Load | Retire | None:
    """Loads come before retirements, and a failure never takes away what serves."""
    if entry is None:
        return Retire(min(serving)) if serving else None
    policy = entry.settings.model_version_policy
    recipes = {version: Recipe(entry, source) for version, source in found.items()}
    broken = {version for version, recipe in recipes.items() if recipe.same_as(failed.get(version))}
    # An older version stands in for one that failed, unless the one that failed still has an instance.
    chosen = policy.select(version for version in found if version not in broken or version in serving)

    outdated = [v for v in chosen if v not in broken and not recipes[v].same_as(serving.get(v))]
    for version in outdated:
        if version not in still_changing:
            return Load(version, recipes[version])
    if outdated or entry.fault or (not chosen and policy.select(found)):
        return None
    unwanted = serving.keys() - chosen
    return Retire(min(unwanted)) if unwanted else None
