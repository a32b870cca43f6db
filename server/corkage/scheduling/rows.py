"""Joins tensors along their first axis, and cuts them apart again."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from corkage.errors import InferenceFailed, InvalidRequest
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.elements import element_spans


def count_rows(inputs: Sequence[Tensor]) -> int:
    shape = inputs[0].shape
    for tensor in inputs:
        if not tensor.shape or tensor.shape[0] != shape[0]:
            actual = ", ".join(f"{each.name} {format_shape(each.shape)}" for each in inputs)
            raise InvalidRequest(f"Invalid input batch size - Expected: the same first size on all; Actual: {actual}")
    return shape[0]


def merge_rows(requests: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    merged = []
    for same in zip(*requests, strict=True):
        first, array = same[0], np.concatenate([each.array for each in same])
        shape = sum([each.shape[0] for each in same]), *first.shape[1:]
        merged.append(Tensor.wrap(first.name, first.datatype, array, shape))
    return merged


def check_rows(outputs: Sequence[Tensor], rows: int) -> None:
    for output in outputs:
        if output.shape[:1] != (rows,):
            raise InferenceFailed(
                f"Inference failed - dynamic_batching needs a row of output for each row of input, but {rows} "
                f"rows gave {output.name!r} the shape {format_shape(output.shape)}"
            )


def split_rows(outputs: Sequence[Tensor], rows: Sequence[int]) -> list[list[Tensor]]:
    """Each request's share of the outputs, as views."""
    starts = [0, *accumulate(rows)]
    check_rows(outputs, starts[-1])
    shares: list[list[Tensor]] = [[] for _ in rows]
    for output in outputs:
        name, datatype, array, shape = output.name, output.datatype, output.array, output.shape
        cuts, row_shape = _string_cuts(output, starts) if datatype == "BYTES" else starts, shape[1:]
        for share, count, (begin, end) in zip(shares, rows, pairwise(cuts), strict=True):
            share.append(Tensor.wrap(name, datatype, array[begin:end], (count, *row_shape)))
    return shares


def _string_cuts(strings: Tensor, row_starts: list[int]) -> list[int]:
    per_row = math.prod(strings.shape[1:])
    _, ends = element_spans(strings.row_major_bytes(), strings.shape[0] * per_row)
    return [int(ends[start * per_row - 1]) if start * per_row else 0 for start in row_starts]
