"""Decides whether two answers to one request differ by more than rounding explains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from corkage.errors import CorkageError
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import Agreement, agreement_of
from corkage.verification.comparison import TOLERANCES, difference
from corkage.verification.rounding import DIRECTIONS, rounding
from corkage.verification.samples import Sample
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# Inputs are nudged by these fractions, in FP32 and in coarser types, to see whether an answer depends on rounding.
_NUDGE, _COARSE_NUDGE, _NUDGES = 1e-5, 2e-2, 4
# Live answers are checked by the million, and a false alarm moves a model that is in use. So they get this much leeway.
_LIVE_LEEWAY = 5
# Whole numbers are counts, ids or sizes, which no rounding has touched. In a larger input they are pixels or the like.
_MOST_EXACT_VALUES = 4096


class Finding(NamedTuple):
    """The difference that one output showed on one sample."""

    sample: Sample
    agreement: Agreement

    def __str__(self) -> str:
        shapes = ", ".join(f"{tensor.name} {format_shape(tensor.shape)}" for tensor in self.sample.inputs)
        return f"on {self.sample.label} ({shapes}), the output {self.agreement.output!r} {self.agreement.worst.text}"


class Judge:
    """Judges answers by the tolerance of one precision, and keeps the reasons for which runs were refused."""

    def __init__(self, precision: str, *, takes_pixels: bool, is_live: bool = False) -> None:
        self.is_coarse, self._takes_pixels = TOLERANCES[precision] > TOLERANCES["FP32"], takes_pixels
        leeway = _LIVE_LEEWAY if is_live and not self.is_coarse else 1
        self.tolerance, self._nudge = (
            leeway * TOLERANCES[precision],
            _COARSE_NUDGE if self.is_coarse else leeway * _NUDGE,
        )
        self.refusals: list[str] = []
        # This is set once the truth is known to follow the thread's direction of rounding.
        self.can_round_otherwise = False

    def attempt(self, run: Run, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return run(inputs)
        except CorkageError as error:
            self.refusals.append(str(error))
            return None

    def findings(self, sample: Sample, actual: list[Tensor], truth: Run) -> Iterator[Finding]:
        """Compares each output, except one that the least disturbance moves about as far, as it does a near tie."""
        disturbed: list[list[Tensor]] | None = None
        for index, (expected, given) in enumerate(zip(sample.expected, actual, strict=True)):
            found = agreement_of(expected, given)
            if not found.is_within(self.tolerance):
                # Coarse rounding may well flip a class, by more than any nudge shows.
                if self.is_coarse and expected.datatype not in FLOATS and expected.shape == given.shape:
                    continue
                if disturbed is None:
                    disturbed = list(filter(None, self._disturbed_answers(sample.inputs, truth)))
                if any(_distance(expected, each[index]) >= _distance(expected, given) / 4 for each in disturbed):
                    continue
            yield Finding(sample, found)

    def worst(self, findings: Iterable[Finding]) -> Finding | None:
        """The largest difference, if that is beyond the tolerance."""
        beyond = (each for each in findings if not each.agreement.is_within(self.tolerance))
        return max(beyond, key=lambda each: each.agreement.worst.share, default=None)

    def _disturbed_answers(self, inputs: list[Tensor], truth: Run) -> Iterator[list[Tensor] | None]:
        """A nudge would push an exact 41 / 41 below 1, as a faulty engine does. Rounding otherwise leaves it at 1."""
        for direction in DIRECTIONS if self.can_round_otherwise else ():
            with rounding(direction):
                answer = self.attempt(truth, inputs)
            yield answer
        # A tie that one nudge leaves alone is mostly turned by the opposite one.
        for seed, sign in product(range(_NUDGES), (1, -1)):
            random = np.random.default_rng(seed)
            yield self.attempt(truth, [self._nudged(tensor, random, sign) for tensor in inputs])

    def _nudged(self, tensor: Tensor, random: np.random.Generator, sign: int) -> Tensor:
        values: Array
        if tensor.datatype in FLOATS:
            values = tensor.array * (1 + sign * random.normal(0, self._nudge, tensor.shape))
            if self.can_round_otherwise and not self.is_coarse and values.size <= _MOST_EXACT_VALUES:
                values = np.where(np.rint(tensor.array) == tensor.array, tensor.array, values)
        elif tensor.datatype == "UINT8" and self._takes_pixels:
            # A few of the pixels change by one step.
            values = tensor.array ^ (sign * random.random(tensor.shape) % 1 < 100 * self._nudge)
        else:
            return tensor
        return Tensor.wrap(tensor.name, tensor.datatype, np.asarray(values).astype(tensor.array.dtype))


def _distance(expected: Tensor, other: Tensor) -> float:
    """Classes and the like are counted, so that one unsteady pixel of a mask does not excuse all the others."""
    if expected.datatype not in FLOATS and expected.datatype in NUMPY_TYPES and expected.shape == other.shape:
        return int(np.count_nonzero(expected.array != other.array))
    return difference(expected, other).share
