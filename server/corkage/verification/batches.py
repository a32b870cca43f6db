"""Checks that a request gets the same answer in a batch, and padded, as it does alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from corkage.errors import CorkageError, InferenceFailed
from corkage.scheduling.padding import Padder
from corkage.scheduling.rows import count_rows, merge_rows, split_rows
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import agreement_of, compare_answers, worst_beyond
from corkage.verification.comparison import TOLERANCES
from corkage.verification.judge import Finding, Judge, Run
from corkage.verification.samples import Sample
from corkage.verification.verdicts import BatchObjection
from corkage_client.wire.datatypes import FLOATS, Array

# A row's neighbours are multiplied by each of these in turn.
_FACTORS = (1000, -1000, 0)
_MOST_BATCHES, _MOST_PADDED, _MOST_ROWS = 4, 8, 3


class BatchCheck:
    """Runs a model against itself, so it needs no reference. `table_rows` bounds the inputs that are indices."""

    def __init__(self, inputs: Ports, run: Run, judge: Judge, table_rows: Mapping[int, int]) -> None:
        self._inputs, self._run, self._judge, self._table_rows = inputs, run, judge, table_rows

    def objection(self, samples: Sequence[Sample], padder: Padder | None) -> BatchObjection | None:
        try:
            return self._against_mixing(samples) or (self._against_padding(samples, padder) if padder else None)
        except InferenceFailed as error:
            return BatchObjection("dynamic_batching", True, str(error).removeprefix("Inference failed - "))

    def padded(self, samples: Sequence[Sample], padder: Padder) -> list[Finding]:
        """How each sample's answer changes when it is padded. Raises InferenceFailed if it cannot be trimmed."""
        return [each for sample in samples[:_MOST_PADDED] for each in self._padded(sample, padder)]

    def _against_mixing(self, samples: Sequence[Sample]) -> BatchObjection | None:
        beside, alone = list[Finding](), list[Finding]()
        for batch in self._batches(samples):
            beside += self._beside_other_rows(batch)
            alone += self._alone(batch)
            # Equal shapes run on the same kernels, so a neighbour may not cause even what rounding otherwise would.
            moved = next((each for each in beside if not each.agreement.is_within(TOLERANCES["FP32"])), None)
            if worst := moved or self._judge.worst(alone):
                return rows_mix(str(worst)) if self._repeats(batch) else rows_in_doubt("its answers do not repeat")
        return None if beside else rows_in_doubt("it takes no batch that could be made up, so give verify_inputs")

    def _batches(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """A few batches with the model's own answers. Single rows are joined, if there are too few others."""
        rows = [(each.label, split_rows(each.inputs, [1] * count)) for each in samples if (count := _rows(each))]
        found = 0
        for label, own in sorted(rows, key=lambda each: len(each[1]) == 1):
            if len(own) == 1:
                alike = [row for _, some in rows for row in some if _shapes(row) == _shapes(own[0])]
                own = [own[0], next((row for row in alike if row is not own[0]), own[0])]
            inputs = merge_rows(own[:_MOST_ROWS])
            if self._fits(inputs) and (answer := self._judge.attempt(self._run, inputs)):
                yield Sample(label, inputs, answer)
                if (found := found + 1) == _MOST_BATCHES:
                    return

    def _beside_other_rows(self, batch: Sample) -> Iterator[Finding]:
        """Keeps the first row and then the last, and gives the others values of quite another size."""
        ones = [1] * _rows(batch)
        for kept in (0, len(ones) - 1):
            for inputs in self._variations(batch.inputs, kept):
                if answer := self._judge.attempt(self._run, inputs):
                    pairs = zip(*(split_rows(each, ones)[kept] for each in (batch.expected, answer)), strict=True)
                    yield from (Finding(batch, agreement_of(*pair)) for pair in pairs)

    def _variations(self, inputs: list[Tensor], kept: int) -> Iterator[list[Tensor]]:
        """Batches that differ from this one in every row but one."""
        rows = split_rows(inputs, [1] * count_rows(inputs))
        everything = range(len(inputs))
        floats = [index for index in everything if inputs[index].datatype in FLOATS]
        # An index, a mask or a text may have to stay as it is for the model to take the row at all.
        choices = [everything, floats] if 0 < len(floats) < len(inputs) else [everything]
        varied = [
            [row if place == kept else self._scaled_row(row, chosen, factor) for place, row in enumerate(rows)]
            for factor, chosen in product(_FACTORS, choices)
        ]
        # The model takes the kept row itself for sure, whatever else it refuses.
        for some in (*varied, [rows[kept]] * len(rows)):
            if list(map(bytes, merged := merge_rows(some))) != list(map(bytes, inputs)):
                yield merged

    def _scaled_row(self, row: list[Tensor], chosen: Sequence[int], factor: int) -> list[Tensor]:
        tables = self._table_rows
        return [_scaled(each, factor, tables.get(index)) if index in chosen else each for index, each in enumerate(row)]

    def _alone(self, batch: Sample) -> Iterator[Finding]:
        ones = [1] * _rows(batch)
        for row, share in zip(split_rows(batch.inputs, ones), split_rows(batch.expected, ones), strict=True):
            if self._fits(row) and (answer := self._judge.attempt(self._run, row)):
                yield from self._judge.findings(Sample(batch.label, row, answer), share, self._run)

    def _repeats(self, batch: Sample) -> bool:
        again = self._judge.attempt(self._run, batch.inputs) or []
        return not again or not worst_beyond(TOLERANCES["FP32"], compare_answers(batch.expected, again))

    def _against_padding(self, samples: Sequence[Sample], padder: Padder) -> BatchObjection | None:
        try:
            findings = self.padded(samples, padder)
        except InferenceFailed as error:
            return BatchObjection("padding", True, str(error))
        if worst := self._judge.worst(findings):
            return BatchObjection("padding", True, f"it changes the answers: {worst}")
        doubt = "the model takes no padded request that could be made up, so give verify_inputs"
        return None if findings else BatchObjection("padding", False, doubt)

    def _padded(self, sample: Sample, padder: Padder) -> Iterator[Finding]:
        length, _ = padder.measure(sample.inputs)
        # The second length is for a model that takes nothing as long as the first.
        for longer in (2 * length + 5, length + 1) if length else ():
            padded = padder.pad(sample.inputs, longer)
            if self._fits(padded) and (outputs := self._judge.attempt(self._run, padded)):
                if alone := self._judge.attempt(self._run, sample.inputs):
                    trimmed = padder.trim(outputs, length, longer)
                    yield from self._judge.findings(sample._replace(expected=alone), trimmed, self._run)
                return

    def _fits(self, inputs: Sequence[Tensor]) -> bool:
        return all(port.shape.accepts(inputs[port.index].shape) for port in self._inputs)


def rows_mix(evidence: str) -> BatchObjection:
    return BatchObjection("dynamic_batching", True, f"a row's answer depends on its neighbours: {evidence}")


def rows_in_doubt(cause: str) -> BatchObjection:
    return BatchObjection("dynamic_batching", False, f"its rows could not be checked, since {cause}")


def _scaled(tensor: Tensor, factor: int, table_rows: int | None) -> Tensor:
    if tensor.datatype == "BYTES":
        return Tensor.from_elements(
            tensor.name, [b"cork " * abs(factor // 100) for _ in tensor.elements()], tensor.shape
        )
    values: Array = (tensor.array.astype(float) + 0.5) * factor
    if tensor.datatype == "BOOL" or "mask" in tensor.name.lower():
        values = np.full(tensor.shape, factor > 0)
    elif table_rows:
        values = values % table_rows
    elif tensor.datatype not in FLOATS:
        limits = np.iinfo(tensor.array.dtype)
        values = np.clip(values, max(limits.min, -(2**20)), min(limits.max, 2**20))
    with np.errstate(over="ignore"):
        return Tensor.wrap(tensor.name, tensor.datatype, values.astype(tensor.array.dtype))


def _shapes(inputs: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in inputs]


def _rows(sample: Sample) -> int:
    with suppress(CorkageError):
        return count_rows(sample.inputs)
    return 0
