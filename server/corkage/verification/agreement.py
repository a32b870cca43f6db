"""The one measure of how well two sets of answers agree, for every check and command that compares them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from corkage.tensors.tensor import Tensor
from corkage.verification.comparison import Difference, bounded, difference
from corkage_client.wire.datatypes import FLOATS, Array

# No format says what an output means, so its name has to tell vectors from other numbers.
VECTOR_NAMES = re.compile("embed|hidden|pool|feature", re.IGNORECASE)


class Agreement(NamedTuple):
    """One output, over any number of pairs of answers."""

    output: str
    worst: Difference
    # This is the largest gap between two values, or None if no pair has had numbers of one shape.
    largest_gap: float | None = None
    # If the output may hold scores, these count its rows and those whose top class is the same in both answers.
    rows: int = 0
    top_class_kept: int = 0
    lowest_cosine: float | None = None

    def merged(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.output,
            max(self.worst, other.worst, key=lambda each: each.share),
            max((each.largest_gap for each in (self, other) if each.largest_gap is not None), default=None),
            self.rows + other.rows,
            self.top_class_kept + other.top_class_kept,
            min((each.lowest_cosine for each in (self, other) if each.lowest_cosine is not None), default=None),
        )

    def is_within(self, tolerance: float) -> bool:
        return self.worst.share <= tolerance and self.worst.share < math.inf

    def __str__(self) -> str:
        if not self.is_within(math.inf):
            return f"{self.output} {self.worst.text}"
        text = f"{self.output} differs by up to {self.worst.share:.2g} of its largest value"
        if self.lowest_cosine is not None:
            return f"{text}, with a cosine of at least {self.lowest_cosine:.4f}"
        return f"{text}, and keeps its top class in {self.top_class_kept} of {self.rows} rows" if self.rows else text


def agreement_of(expected: Tensor, actual: Tensor, *, as_vectors: bool | None = None) -> Agreement:
    """Unless `as_vectors` says whether the output holds vectors or scores, its name does."""
    name, shape, worst = expected.name, expected.shape, difference(expected, actual)
    found = Agreement(name, worst, worst.gap if worst.gap < math.inf else None)
    has_floats = expected.datatype in FLOATS and actual.datatype in FLOATS and expected.nbytes
    if not has_floats or shape != actual.shape or not shape or shape[-1] < 2:
        return found
    wanted, given = bounded(expected), bounded(actual)
    if VECTOR_NAMES.search(name) if as_vectors is None else as_vectors:
        # Each token has a vector of its own, while an image's features make one.
        width = math.prod(shape[-1 if len(shape) <= 3 else 1 :])
        return found._replace(lowest_cosine=_lowest_cosine(wanted.reshape(-1, width), given.reshape(-1, width)))
    kept = wanted.argmax(-1) == given.argmax(-1)
    return found._replace(rows=kept.size, top_class_kept=int(kept.sum()))


def compare_answers(expected: Iterable[Tensor], actual: Iterable[Tensor]) -> list[Agreement]:
    """Each output that either answer has. A stream's answer may have one several times."""
    sides = defaultdict[str, tuple[list[Tensor], list[Tensor]]](lambda: ([], []))
    for side, answer in enumerate((expected, actual)):
        for tensor in answer:
            sides[tensor.name][side].append(tensor)
    return by_output(
        agreement_of(wanted, given)
        if wanted and given
        else Agreement(name, Difference(math.inf, "is missing" if wanted else "is new"))
        for name in sorted(sides)
        for wanted, given in zip_longest(*sides[name])
    )


def by_output(agreements: Iterable[Agreement]) -> list[Agreement]:
    """Merges those of the same output."""
    groups = defaultdict[str, list[Agreement]](list)
    for each in agreements:
        groups[each.output].append(each)
    return [reduce(Agreement.merged, group) for group in groups.values()]


def worst_beyond(tolerance: float, agreements: Iterable[Agreement]) -> Agreement | None:
    beyond = (each for each in agreements if not each.is_within(tolerance))
    return max(beyond, key=lambda each: each.worst.share, default=None)


def _lowest_cosine(wanted: Array, given: Array) -> float:
    with np.errstate(all="ignore"):
        cosines = np.vecdot(wanted, given) / (np.linalg.norm(wanted, axis=1) * np.linalg.norm(given, axis=1))
    # Zeros have no direction.
    return float(np.where(np.isfinite(cosines), cosines, (wanted == given).all(1)).min())
