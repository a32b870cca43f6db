"""Which version answers a request, and when one set of such rules gives way to the next. Like `plan`, it is pure."""

import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from corkage.config.kind_settings import CommonSettings

# A program that embeds the server may seed the shared generator, or rely on its sequence.
_RANDOM = random.Random()


class VersionLabel(str):
    """A label from a place that takes no numbers. A plain string may be a number or a label."""


class OptionalLabel(VersionLabel):
    """TensorFlow Serving's label. As in OVMS, a model that has no labels takes any for no version at all."""


@dataclass(frozen=True)
class Routes:
    """The labels and the routing that are in force, which are not always the config's."""

    # This version answers for the model where no weights apply, as for its metadata.
    default: int | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[int, float] = field(default_factory=dict)
    shadow: int | None = None
    # These are the settings that the routes were made from.
    source: object = None

    @cached_property
    def _running_weights(self) -> tuple[list[int], list[float]]:
        return list(self.weights), list(accumulate(self.weights.values()))

    def draw(self) -> int:
        versions, totals = self._running_weights
        return _RANDOM.choices(versions, cum_weights=totals)[0]

    def share_of(self, version: int) -> float:
        """Its part of the requests that name no version."""
        if self.weights:
            return self.weights.get(version, 0) / sum(self.weights.values())
        return float(version == self.default)

    @property
    def versions(self) -> set[int]:
        return set(filter(None, [self.default, self.shadow, *self.labels.values(), *self.weights]))


def named_versions(settings: CommonSettings) -> set[int]:
    return set(filter(None, [settings.routing.shadow, *settings.version_labels.values(), *settings.routing.weights]))


def next_routes(
    settings: CommonSettings, served: Collection[int], selected: Collection[int], in_force: Routes, *, is_settled: bool
) -> Routes:
    """The routes of the settings once every version that they name is served, and until then those in force.

    `selected` holds the versions that the policy selects, and `is_settled` says that no more will load for now.
    """
    possible = _possible_routes(settings, served, selected, in_force.default)
    if named_versions(settings).issubset(served) or possible.source == in_force.source:
        return possible
    # With nothing to fall back on, as at start, a missing shadow or canary must not take the whole model down.
    is_usable = in_force.default in served and all(version in served for version in in_force.weights)
    return possible if is_settled and not is_usable else in_force


def _possible_routes(
    settings: CommonSettings, served: Collection[int], selected: Collection[int], default: int | None
) -> Routes:
    routing = settings.routing
    weights = {version: weight for version, weight in routing.weights.items() if version in served}
    if routing.weights:
        # A version never stands in for one with more weight, so a canary cannot get all requests by accident.
        most = max(routing.weights.values())
        default = max((version for version, weight in weights.items() if weight == most), default=None)
    elif latest := max((version for version in selected if version in served), default=None):
        default = latest
    elif default not in served:
        default = max((version for version in served if version != routing.shadow), default=None)
    shadow = routing.shadow if routing.shadow in served else None
    source = settings.version_labels, routing
    return Routes(default, settings.version_labels, weights if default else {}, shadow, source)
