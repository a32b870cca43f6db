"""Measures the difference between two answers, and sets how large it may be."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# A tolerance is a fraction of an output's largest value, chosen by the coarsest type that the model computes in.
# docs/reference/verification.md lists the differences of the real models that these values are based on.
TOLERANCES = {"FP64": 2e-4, "FP32": 2e-4, "TF32": 0.05, "FP16": 0.05, "BF16": 0.25, "INT8": 0.25}
# An output near zero is only rounding noise, so differences are measured against at least this scale.
_SMALLEST_SCALE = 1e-2
# Engines differ in where they overflow, so anything from here on counts as infinite.
_HUGE = 1e30
# No format says what an output means. One with such a name is taken to hold vectors, and not the scores of classes.
VECTOR_NAMES = re.compile("embed|hidden|pool|feature", re.IGNORECASE)


class Difference(NamedTuple):
    """How far an output is from the reference's."""

    # The share is a fraction of the output's largest value. It is infinite if no number applies, as for another shape.
    share: float
    # The text completes the sentence "the output ...".
    text: str
    # This is the largest gap between two values, and is infinite where the outputs are not numbers of one shape.
    gap: float = math.inf

    @property
    def without_values(self) -> str:
        return f"differs by {self.gap:.3g}" if 0 < self.share < math.inf else self.text


def difference(expected: Tensor, actual: Tensor) -> Difference:
    if (expected.datatype, expected.shape) != (actual.datatype, actual.shape):
        shapes = [f"{each.datatype} {format_shape(each.shape)}" for each in (actual, expected)]
        return Difference(math.inf, f"is {shapes[0]} and not {shapes[1]}")
    if expected.datatype not in FLOATS and bytes(expected) == bytes(actual):
        return Difference(0, "is the same", 0)
    if expected.datatype not in NUMPY_TYPES:
        return Difference(math.inf, "differs")
    wanted, given = _bounded(expected), _bounded(actual)
    if (np.isnan(wanted) != np.isnan(given)).any():
        return Difference(math.inf, "differs in where it is NaN")
    gap = float(np.nanmax(np.abs(given - wanted), initial=0))
    if expected.datatype not in FLOATS:
        return Difference(math.inf, "differs", gap)
    largest = float(np.abs(wanted[np.abs(wanted) < _HUGE]).max(initial=0))
    return Difference(
        gap / max(largest, _SMALLEST_SCALE), f"differs by {gap:.3g} where its largest value is {largest:.3g}", gap
    )


class ComparedOutput(NamedTuple):
    name: str
    difference: Difference
    # If the output may hold scores, these count its rows and those whose top class is the same in both answers.
    rows: int = 0
    kept: int = 0

    def __str__(self) -> str:
        return f"{self.name!r} {self.difference.text}"


def compare_answers(expected: Iterable[Tensor], actual: Iterable[Tensor]) -> list[ComparedOutput]:
    """Each output that either answer has."""
    wanted, given = ({tensor.name: tensor for tensor in answer} for answer in (expected, actual))
    return [
        _compared(wanted[name], given[name])
        if name in wanted and name in given
        else ComparedOutput(name, Difference(math.inf, "is missing" if name in wanted else "is new"))
        for name in sorted(wanted | given)
    ]


def _compared(expected: Tensor, actual: Tensor) -> ComparedOutput:
    found = ComparedOutput(expected.name, difference(expected, actual))
    may_hold_scores = {expected.datatype, actual.datatype} <= set(FLOATS) and not VECTOR_NAMES.search(expected.name)
    if not may_hold_scores or expected.shape != actual.shape or not expected.shape or expected.shape[-1] < 2:
        return found
    kept = _bounded(expected).argmax(-1) == _bounded(actual).argmax(-1)
    return found._replace(rows=kept.size, kept=int(kept.sum()))


def _bounded(tensor: Tensor) -> Array:
    return np.clip(np.atleast_1d(tensor.array).astype(np.float64), -_HUGE, _HUGE)
