"""Measures the difference between two answers, and sets how large it may be."""

import json
import math
from typing import NamedTuple

import numpy as np

from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# A tolerance is a fraction of an output's largest value, chosen by the coarsest type that the model computes in.
# docs/performance.md lists the differences of the real models that these values are based on.
TOLERANCES = {"FP64": 2e-4, "FP32": 2e-4, "TF32": 0.05, "FP16": 0.05, "BF16": 0.25, "INT8": 0.25}
# A tolerance that is meant to let coarse types in must not hide that rows mix.
LOOSEST_FOR_BATCHES = TOLERANCES["FP16"]
# An output near zero is only rounding noise, so differences are measured against at least this scale.
_SMALLEST_SCALE = 1e-2
# Engines differ in where they overflow, so anything from here on counts as infinite.
_HUGE = 1e30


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
        numbers = _numbers_of_objects(expected, actual) if expected.datatype == "BYTES" else None
        return difference(*numbers) if numbers else Difference(math.inf, "differs")
    wanted, given = bounded(expected), bounded(actual)
    if (np.isnan(wanted) != np.isnan(given)).any():
        return Difference(math.inf, "differs in where it is NaN")
    gap = float(np.nanmax(np.abs(given - wanted), initial=0))
    if expected.datatype not in FLOATS:
        return Difference(math.inf, "differs", gap)
    largest = float(np.abs(wanted[np.abs(wanted) < _HUGE]).max(initial=0))
    return Difference(
        gap / max(largest, _SMALLEST_SCALE), f"differs by {gap:.3g} where its largest value is {largest:.3g}", gap
    )


def _numbers_of_objects(*answers: Tensor) -> list[Tensor] | None:
    """The fractions in answers whose elements are JSON objects or lists, if the answers differ in nothing else."""
    outlines, fractions = [], []
    for answer in answers:
        found: list[str] = []
        try:
            outlines.append([json.loads(each, parse_float=found.append) for each in answer.elements()])
        except (ValueError, RecursionError):
            return None
        fractions.append(Tensor(answer.name, np.array(found, np.float64)))
    are_objects = all(isinstance(each, dict | list) for each in outlines[0])
    return fractions if are_objects and json.dumps(outlines[0]) == json.dumps(outlines[1]) else None


def bounded(tensor: Tensor) -> Array:
    return np.clip(np.atleast_1d(tensor.array).astype(np.float64), -_HUGE, _HUGE)
