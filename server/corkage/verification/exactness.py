"""Measures answers in the terms of a stated accuracy, and says whether they keep it."""

import math
import re
from collections.abc import Sequence

import numpy as np

from corkage.config.accuracy import Accuracy
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import Agreement, agreement_of
from corkage.verification.comparison import TOLERANCES, Difference, bounded
from corkage_client.wire.datatypes import FLOATS, Array

# Among several outputs, only its name can tell that one holds classes, and not boxes or prices.
CLASS_NAMES = re.compile("logit|prob|class|softmax|label", re.IGNORECASE)
# A model that keeps its share of top classes has a run of misses as bad as this only once in so many times.
_ODDS_AGAINST_CHANCE = 10_000
_NEAR_TIE = TOLERANCES["FP32"]


def measured(accuracy: Accuracy, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> list[Agreement]:
    """Both answers have their outputs in the same order."""
    pairs = zip(map(_without_unit_axes, expected), map(_without_unit_axes, actual), strict=True)
    if not accuracy.top_class:
        return [agreement_of(*pair, as_vectors=True) for pair in pairs]
    return [_of_classes(*pair, is_only_output=len(expected) == 1) for pair in pairs]


def _without_unit_axes(output: Tensor) -> Tensor:
    """A pooled image is often left with a height and a width of 1."""
    is_pooled = output.datatype in FLOATS and len(output.shape) > 2 and set(output.shape[2:]) == {1}
    return Tensor.wrap(output.name, output.datatype, output.array.reshape(output.shape[:2])) if is_pooled else output


def _of_classes(expected: Tensor, actual: Tensor, *, is_only_output: bool) -> Agreement:
    found = agreement_of(expected, actual, as_vectors=False)
    if not (is_only_output or CLASS_NAMES.search(expected.name)):
        return found._replace(rows=0, top_class_kept=0)
    if ("INT" in expected.datatype or expected.datatype == "BOOL") and expected.shape == actual.shape:
        kept = expected.array == actual.array
        return Agreement(expected.name, Difference(0, "holds classes"), 0, kept.size, int(kept.sum()))
    if not found.rows:
        return found
    wanted, given = bounded(expected), bounded(actual)
    kept = min((_keeps_top_class(wanted, given, axis) for axis in _class_axes(expected.shape)), key=np.mean)
    return found._replace(rows=kept.size, top_class_kept=int(kept.sum()))


def _class_axes(shape: tuple[int, ...]) -> list[int]:
    """An image's classes come first or last. Unless its height and width show which, it has to keep both."""
    if len(shape) < 4:
        return [-1]
    is_square_after, is_square_before = len(set(shape[2:])) == 1, len(set(shape[1:-1])) == 1
    return [1, -1] if is_square_after == is_square_before else [1] if is_square_after else [-1]


def _keeps_top_class(wanted: Array, given: Array, axis: int) -> Array:
    """A class that the reference has within rounding of its best is as good as that."""
    chosen = np.take_along_axis(wanted, given.argmax(axis, keepdims=True), axis).squeeze(axis)
    return np.asarray(chosen >= wanted.max(axis) - _NEAR_TIE * np.abs(wanted.max(axis)))


def figure_of(accuracy: Accuracy, outputs: Sequence[Agreement]) -> float | None:
    """That of the worst output, or None if the measure applies to none."""
    figures = [figure for each in outputs if (figure := _figure(accuracy, each)) is not None]
    return (max if accuracy.difference else min)(figures, default=None)


def _figure(accuracy: Accuracy, output: Agreement) -> float | None:
    if accuracy.top_class:
        return output.top_class_kept / output.rows if output.rows else None
    return output.lowest_cosine if accuracy.cosine else output.largest_gap


def in_words(accuracy: Accuracy, figure: float) -> str:
    """It is rounded towards the worse side."""
    if accuracy.difference:
        return f"a difference of up to {figure:.3g}"
    if accuracy.cosine:
        return f"a cosine of at least {math.floor(figure * 1e5) / 1e5:g}"
    return f"the same top class in {math.floor(figure * 1000) / 10:g}% of rows"


def shortfall(accuracy: Accuracy, outputs: Sequence[Agreement], *, allows_for_chance: bool = False) -> str | None:
    """Why the answers do not keep the accuracy, with none of their own values. Each output is listed once."""
    for each in outputs:
        name, figure = f"the output {each.output!r}", _figure(accuracy, each)
        if figure is None or not each.is_within(math.inf):
            if not each.is_within(TOLERANCES["FP32"]):
                uncovered = f", and {accuracy.measure} does not apply to it" * each.is_within(math.inf)
                return f"{name} {each.worst.without_values}{uncovered}"
            continue
        is_missed = figure > accuracy.difference if accuracy.difference else figure < accuracy.stated[accuracy.measure]
        may_be_chance = (
            allows_for_chance and accuracy.top_class and _may_be_chance(figure, accuracy.top_class, each.rows)
        )
        if is_missed and not may_be_chance:
            return f"{name} has {in_words(accuracy, figure)}"
    return None


def _may_be_chance(share: float, stated: float, rows: int) -> bool:
    """By Chernoff's bound on the tail of a binomial distribution."""
    if stated == 1:
        return False
    divergence = sum(seen * math.log(seen / due) for seen, due in ((share, stated), (1 - share, 1 - stated)) if seen)
    return rows * divergence < math.log(_ODDS_AGAINST_CHANCE)
