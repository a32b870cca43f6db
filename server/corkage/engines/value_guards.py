"""Refuses the values on which an engine would crash the process, or answer with made-up data.

Guards check the inputs before a run. Values that the model computes are checked by `openvino.hazards`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from corkage.errors import InvalidRequest
from corkage.tensors.decoding import invalid_input
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

# A guard takes all inputs, in port order, and raises if the request must be refused.
Guard = Callable[[Sequence[Tensor]], None]

# OpenVINO computes all of these as INT32.
CUT_TO_32_BITS = frozenset({"INT64", "UINT64", "UINT32"})
USE_ONNX_RUNTIME = 'For such inputs, serve an ONNX model with "backend": "onnxruntime" and no target_device'
# Up to here, Python is done before NumPy has set out.
_FEW_VALUES = 128


def _within(position: int, low: int, high: int, explanation: str, column: int | None = None) -> Guard:
    def guard(inputs: Sequence[Tensor]) -> None:
        values = inputs[position].array
        if column is not None:
            values = values[..., column : column + 1]
        for extreme in _extremes(values):
            if not low <= extreme <= high:
                raise invalid_input(inputs[position].name, "Invalid input value", f"{extreme} {explanation}")

    return guard


def _extremes(values: Array) -> tuple[int, int]:
    if values.size <= _FEW_VALUES and values.dtype.kind in "iu":
        numbers = [0, *values.ravel().tolist()]
        return min(numbers), max(numbers)
    return int(values.min(initial=0)), int(values.max(initial=0))


def fits_32_bits(position: int) -> Guard:
    explanation = f"does not fit INT32, in which OpenVINO computes. {USE_ONNX_RUNTIME}"
    return _within(position, -(2**31), 2**31 - 1, explanation)


def holds_numbers(position: int, *, finite: bool) -> Guard:
    what = "NaN or infinity" if finite else "NaN"
    detail = f"it holds {what}, which OpenVINO would turn into a number. {USE_ONNX_RUNTIME}"

    def guard(inputs: Sequence[Tensor]) -> None:
        values = inputs[position].array
        if not np.isfinite(values).all() if finite else np.isnan(values).any():
            raise invalid_input(inputs[position].name, "Invalid input value", detail)

    return guard


def indexes_a_table(position: int, rows: int, column: int | None = None) -> Guard:
    return _within(position, -rows, rows - 1, f"is out of bounds for the model's table of {rows} rows", column)


def not_empty(position: int) -> Guard:
    def guard(inputs: Sequence[Tensor]) -> None:
        if not inputs[position].nbytes:
            raise empty_input(inputs[position])

    return guard


def empty_input(tensor: Tensor) -> InvalidRequest:
    detail = f"Expected: at least one element; Actual: {format_shape(tensor.shape)}"
    return invalid_input(tensor.name, "Invalid input shape", detail)
