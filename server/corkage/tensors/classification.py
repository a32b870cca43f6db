"""Triton's `classification` parameter: an output's best classes in place of its scores."""

from collections.abc import Sequence

import numpy as np

from corkage.errors import InvalidRequest
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES

_MOST_CLASSES = 100_000
_BLOCK_SCORES = 2**18


def top_classes(scores: Tensor, count: int, labels: Sequence[str], *, is_batched: bool) -> Tensor:
    """`score:index` or `score:index:label`, best first, with a row for each row of a batch."""
    if scores.datatype not in NUMPY_TYPES:
        raise InvalidRequest(f"Invalid parameter classification - {scores.name!r} is {scores.datatype}, not scores")
    # Triton would rank a model's rows all together unless it batches them, which no caller can mean.
    has_rows = is_batched or (len(scores.shape) > 1 and scores.shape[0] != 1)
    rows = (
        scores.array.reshape(scores.shape[0], int(np.prod(scores.shape[1:])))
        if has_rows
        else scores.array.reshape(1, -1)
    )
    count = min(count, rows.shape[1])
    if len(rows) * max(count, 1) > _MOST_CLASSES:
        raise InvalidRequest(f"Invalid parameter classification - Expected: at most {_MOST_CLASSES} classes in all")
    is_float, best = scores.datatype in FLOATS, np.empty((len(rows), 0), np.intp)
    # The columns are ranked a block at a time against the best so far, so memory does not grow with the scores.
    step = _BLOCK_SCORES // max(len(rows), 1)
    for start in range(0, rows.shape[1], step):
        columns = np.arange(start, min(start + step, rows.shape[1]))
        candidates = np.hstack([best, np.broadcast_to(columns, (len(rows), len(columns)))])
        values = np.take_along_axis(rows, candidates, 1)
        # Both keys reverse the order, so that a stable sort puts the first of equal scores first, and NaN last.
        order = np.argsort(-values.astype(np.float64) if is_float else ~values, axis=1, kind="stable")
        best = np.take_along_axis(candidates, order[:, :count], 1)
    entries = [
        f"{float(row[index]):.6f}:{index}" if is_float else f"{int(row[index])}:{index}"
        for row, indices in zip(rows, best, strict=True)
        for index in indices
    ]
    labelled = (
        f"{text}:{labels[i]}" if i < len(labels) else text
        for text, i in zip(entries, best.ravel().tolist(), strict=True)
    )
    return Tensor.from_elements(scores.name, labelled, best.shape if has_rows else (count,))
