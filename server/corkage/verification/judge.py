"""Decides whether two answers to one request differ by more than rounding explains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from corkage.errors import CorkageError
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import Agreement, agreement_of
from corkage.verification.comparison import TOLERANCES, difference
from corkage.verification.samples import Sample
from corkage_client.wire.datatypes import FLOATS, Array

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# Inputs are nudged by these fractions, in FP32 and in coarser types, to see whether an answer depends on rounding.
_NUDGE, _COARSE_NUDGE, _NUDGES = 1e-5, 2e-2, 4


class Finding(NamedTuple):
    """The difference that one output showed on one sample."""

    sample: Sample
    agreement: Agreement

    def __str__(self) -> str:
        shapes = ", ".join(f"{tensor.name} {format_shape(tensor.shape)}" for tensor in self.sample.inputs)
        return f"on {self.sample.label} ({shapes}), the output {self.agreement.output!r} {self.agreement.worst.text}"


class Judge:
    """Judges answers by the tolerance of one precision, and keeps the reasons for which runs were refused."""

    def __init__(self, precision: str, *, takes_pixels: bool) -> None:
        self._tolerance, self._takes_pixels = TOLERANCES[precision], takes_pixels
        self.is_coarse = self._tolerance > TOLERANCES["FP32"]
        self.refusals: list[str] = []

    def attempt(self, run: Run, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return run(inputs)
        except CorkageError as error:
            self.refusals.append(str(error))
            return None

    def findings(self, sample: Sample, actual: list[Tensor], truth: Run) -> Iterator[Finding]:
        """Compares each output, except one that moves about as far when the inputs are nudged, as a near tie does."""
        nudged: list[list[Tensor]] | None = None
        for index, (expected, given) in enumerate(zip(sample.expected, actual, strict=True)):
            found = agreement_of(expected, given)
            if not found.is_within(self._tolerance):
                # Coarse rounding may well flip a class, by more than any nudge shows.
                if self.is_coarse and expected.datatype not in FLOATS and expected.shape == given.shape:
                    continue
                if nudged is None:
                    attempts = (self.attempt(truth, inputs) for inputs in self._nudged(sample.inputs))
                    nudged = list(filter(None, attempts))
                if any(difference(expected, each[index]).share >= found.worst.share / 4 for each in nudged):
                    continue
            yield Finding(sample, found)

    def worst(self, findings: Iterable[Finding]) -> Finding | None:
        """The largest difference, if that is beyond the tolerance."""
        beyond = (each for each in findings if not each.agreement.is_within(self._tolerance))
        return max(beyond, key=lambda each: each.agreement.worst.share, default=None)

    def _nudged(self, inputs: list[Tensor]) -> Iterator[list[Tensor]]:
        random, share = np.random.default_rng(0), _COARSE_NUDGE if self.is_coarse else _NUDGE

        def nudge(tensor: Tensor) -> Tensor:
            values: Array
            if tensor.datatype in FLOATS:
                values = tensor.array * random.normal(1, share, tensor.shape)
            elif tensor.datatype == "UINT8" and self._takes_pixels:
                # A few of the pixels change by one step.
                values = tensor.array ^ (random.random(tensor.shape) < 100 * share)
            else:
                return tensor
            return Tensor.wrap(tensor.name, tensor.datatype, np.asarray(values).astype(tensor.array.dtype))

        for _ in range(_NUDGES):
            yield list(map(nudge, inputs))
