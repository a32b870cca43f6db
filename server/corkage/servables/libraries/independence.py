"""Tries a model on made-up rows, to learn its outputs and whether its callers can share batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage.servables.libraries.predictor import Arrays, Declarations, Predictor
from corkage.servables.python.declarations import ANY_DATATYPE
from corkage_client.wire.datatypes import DATATYPES

_FEWEST_ROWS = 6
_ROUNDING = 1e-5


class RowTrial(NamedTuple):
    outputs: Declarations | None
    # This completes the sentence "it runs without batches, because ...".
    objection: str | None


def try_rows(model: Predictor) -> RowTrial:
    tried = [(row, _attempt(model, [row])) for row in model.inputs.made_up()]
    taken = [(row, alone) for row, alone in tried if alone is not None]
    if len(taken) < _FEWEST_ROWS:
        return RowTrial(None, "no made-up rows suit it, so nothing shows that its rows are independent")
    rows = [row for row, _ in taken]
    # Half of them have other statistics than all do. A repeated row shows a step that counts or drops equal ones.
    batches = taken, [*taken[::-2], taken[-1]]
    if not all(_agrees(_attempt(model, [row for row, _ in each]), [alone for _, alone in each]) for each in batches):
        return RowTrial(None, "its answer to a row depends on the other rows, or on chance")
    outputs = {name: _declaration(np.asarray(each)) for name, each in model.predict(_joined(rows)).items()}
    if any(datatype == ANY_DATATYPE for datatype, _ in (model.inputs.declared or {}).values()):
        return RowTrial(outputs, "the types of its inputs are not known")
    if any(_attempt(model, [*rows, row]) is not None for row, alone in tried if alone is None):
        return RowTrial(outputs, "it answers a row among others that it refuses alone")
    return RowTrial(outputs, None)


def _attempt(model: Predictor, rows: Sequence[Arrays]) -> list[Any] | None:
    try:
        return model.evidence(_joined(rows))
    except Exception:  # A model's own code may raise anything.
        return None


def _joined(rows: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _agrees(together: list[Any] | None, alone: Sequence[list[Any]]) -> bool:
    if together is None or any(len(each) != len(together) for each in alone):
        return False
    for place, whole in enumerate(map(np.asarray, together)):
        if whole.shape[:1] != (len(alone),):
            return False
        if not all(is_close(whole[row : row + 1], np.asarray(each[place])) for row, each in enumerate(alone)):
            return False
    return True


def is_close(one: Any, other: Any) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        # As text, a missing value equals another.
        return bool((one.astype(str) == other.astype(str)).all())
    # In a narrow type, a sum's rounding follows its largest terms. A table's columns each have a scale of their own.
    rounding = max(_ROUNDING, 8 * float(np.finfo(one.dtype).eps))
    scale = np.abs(other[np.isfinite(other)]).max(initial=0) if one.itemsize < 8 else _ROUNDING
    return bool(np.allclose(one, other, rounding, rounding * scale, equal_nan=True))


def _declaration(output: Any) -> tuple[str, Sequence[int] | None]:
    return DATATYPES.get(output.dtype, "BYTES"), [-1, *output.shape[1:]]
