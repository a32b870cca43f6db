"""Picks the best of the trials for rate, for latency, and for a limit on latency."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from corkage.tools.tuning.trials import Load, Trial

# Short trials differ by about this much anyway, so a later and more elaborate candidate has to win by more.
_NOISE = 1.05
# Unless a budget says otherwise, no gain in rate is worth a p99 this many times that of a lone request.
MOST_SLOWDOWN = 10


class Offer(NamedTuple):
    trial: Trial
    load: Load


class Offers(NamedTuple):
    advised: Offer
    # With a budget, these two are not offered.
    rate: Offer | None = None
    latency: Offer | None = None


def best_of(trials: Sequence[Trial], budget_ms: float | None) -> Offers | None:
    choices = [Offer(trial, load) for trial in trials if not trial.objection for load in trial.loads]
    if not choices:
        return None
    if budget_ms:
        return Offers(_fastest(choices, budget_ms))
    latency = choices[0]
    for each in choices:
        # The median decides, since the p99 of a short trial is mostly chance.
        if each.load["p50_ms"] * _NOISE < latency.load["p50_ms"]:
            latency = each
    return Offers(_fastest(choices, MOST_SLOWDOWN * latency.load["p99_ms"]), _fastest(choices, math.inf), latency)


def _fastest(choices: Sequence[Offer], most_p99_ms: float) -> Offer:
    best, *others = [each for each in choices if each.load["p99_ms"] <= most_p99_ms]
    for each in others:
        if each.load["requests_per_second"] > best.load["requests_per_second"] * _NOISE:
            best = each
    return best
