"""BYTES inputs, and OVMS's conventions for strings that travel in UINT8 matrices."""

import math

import numpy as np

from corkage.tensors.decoding import DecodeBudget, invalid_input
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array
from corkage_client.wire.elements import element_spans


def checked_spans(tensor: Tensor) -> tuple[Array, Array]:
    """Where each element of a client's BYTES tensor begins and ends."""
    try:
        return element_spans(tensor.row_major_bytes(), math.prod(tensor.shape))
    except ValueError as error:
        raise invalid_input(tensor.name, "Invalid BYTES framing", str(error)) from None


def checked_elements(tensor: Tensor) -> list[memoryview]:
    framed = tensor.row_major_bytes()
    return [framed[begin:end] for begin, end in zip(*checked_spans(tensor), strict=True)]


def pad_strings(tensor: Tensor, budget: DecodeBudget) -> Tensor:
    """N strings as a UINT8 matrix with a row each, filled with zeros to one more than the longest."""
    elements = checked_elements(tensor)
    width = max(map(len, elements), default=0) + 1
    budget.spend(len(elements) * width, f"Padding {len(elements)} strings to {width} bytes each")
    budget.reserve(len(elements) * width)
    matrix = np.zeros((len(elements), width), np.uint8)
    for row, element in zip(matrix, elements, strict=True):
        row[: len(element)] = element
    return Tensor.wrap(tensor.name, "UINT8", matrix)


def unpad_strings(tensor: Tensor) -> Tensor:
    """The rows of a UINT8 matrix as strings, each cut at its first zero."""
    return Tensor.from_elements(tensor.name, (row.tobytes().partition(b"\0")[0] for row in tensor.array))
