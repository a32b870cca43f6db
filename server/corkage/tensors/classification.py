"""Triton's `classification` parameter: an output's best classes in place of its scores."""

from collections.abc import Sequence

import numpy as np

from corkage.errors import InvalidRequest
from corkage.tensors.tensor import Tensor
from corkage_client.tables.classes import best_columns
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES

MOST_CLASSES = 100_000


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
    if len(rows) * max(count, 1) > MOST_CLASSES:
        raise InvalidRequest(f"Invalid parameter classification - Expected: at most {MOST_CLASSES} classes in all")
    is_float, best = scores.datatype in FLOATS, best_columns(rows, count)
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
