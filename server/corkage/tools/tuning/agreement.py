"""How well the answers of a coarser precision agree with the reference's, in the measures that suit each output."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from corkage.tensors.tensor import Tensor
from corkage.verification import comparison
from corkage_client.wire.datatypes import FLOATS

# Among many samples a few are nearly ties, which any rounding may decide the other way.
_LOWEST_SHARE_KEPT, _LOWEST_COSINE = 0.95, 0.99
_CLASSES = re.compile("logit|prob|class|softmax", re.IGNORECASE)
# Rows of this many values may be the scores of classes, or as well a forecast.
_MANY_COLUMNS = 10


@dataclass
class Agreement:
    """One output, over all the samples that it was judged on."""

    output: str
    # This is a fraction of the output's largest value, or None if no number applies, as for another shape.
    largest_difference: float | None
    top_class_kept: int | None = None
    rows: int | None = None
    lowest_cosine: float | None = None
    # Unless the output is known to hold classes, its top class is only reported.
    holds_classes: bool = False

    def is_within(self, tolerance: float) -> bool:
        return self.largest_difference is not None and self.largest_difference <= tolerance

    @property
    def keeps_meaning(self) -> bool:
        if self.lowest_cosine is not None:
            return self.lowest_cosine >= _LOWEST_COSINE
        return self.holds_classes and (self.top_class_kept or 0) >= _LOWEST_SHARE_KEPT * (self.rows or 1)

    def __str__(self) -> str:
        if self.largest_difference is None:
            return f"{self.output} differs"
        text = f"{self.output} differs by up to {self.largest_difference:.2g} of its largest value"
        if self.lowest_cosine is not None:
            return f"{text}, with a cosine of at least {self.lowest_cosine:.4f}"
        return f"{text}, and keeps its top class in {self.top_class_kept} of {self.rows} rows" if self.rows else text


def agreement_of(answers: Sequence[tuple[Tensor, Tensor]], labels: int) -> Agreement:
    """Takes one output as expected and as given for each sample, and the number of the model's class labels."""
    first = answers[0][0]
    name, shape = first.name, first.shape
    largest = max(comparison.difference(*pair).share for pair in answers)
    found = Agreement(name, largest if largest < math.inf else None)
    if largest == math.inf or first.datatype not in FLOATS or not shape or shape[-1] < 2:
        return found
    pairs = [
        (np.atleast_2d(wanted.array).astype(np.float64), np.atleast_2d(given.array).astype(np.float64))
        for wanted, given in answers
        if wanted.nbytes
    ]
    if comparison.VECTOR_NAMES.search(name):
        # Each token has a vector of its own, while an image's features make one.
        start = -1 if len(shape) <= 3 else 1
        vectors = [[each.reshape(-1, math.prod(each.shape[start:])) for each in pair] for pair in pairs]
        cosines = [_cosine(*both) for wanted, given in vectors for both in zip(wanted, given, strict=True)]
        found.lowest_cosine = min(cosines, default=None)
        return found
    found.holds_classes = bool(_CLASSES.search(name)) or shape[-1] == labels
    if found.holds_classes or (len(shape) == 2 and shape[-1] >= _MANY_COLUMNS):
        kept = [wanted.argmax(-1) == given.argmax(-1) for wanted, given in pairs]
        found.top_class_kept, found.rows = sum(int(each.sum()) for each in kept), sum(each.size for each in kept)
    return found


def _cosine(wanted: np.ndarray, given: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        cosine = float(wanted @ given / (np.linalg.norm(wanted) * np.linalg.norm(given)))
    # Zeros and infinities have no direction.
    return cosine if math.isfinite(cosine) else float(np.array_equal(wanted, given))
