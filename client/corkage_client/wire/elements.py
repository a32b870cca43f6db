"""The framing of BYTES tensors: each element is a little-endian 32-bit length and then its bytes."""

import struct
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_LENGTH = struct.Struct("<I")
PREFIX_BYTES = _LENGTH.size


def frame_elements(elements: Iterable[bytes | memoryview]) -> bytearray:
    framed = bytearray()
    for element in elements:
        framed += _LENGTH.pack(len(element))
        framed += element
    return framed


def element_spans(framed: memoryview, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each element begins and ends. Raises ValueError unless the bytes are exactly `count` elements."""
    bounds = array("q", [0])
    position, size = 0, len(framed)
    for index in range(count):
        if position + PREFIX_BYTES > size:
            raise ValueError(f"expected {count} elements, each after a 4-byte length; the data ends after {index}")
        (length,) = _LENGTH.unpack_from(framed, position)
        position += PREFIX_BYTES + length
        if position > size:
            remaining = size - position + length
            raise ValueError(f"the 4-byte length of element {index} says {length} bytes, but only {remaining} follow")
        bounds.append(position)
    if position != size:
        raise ValueError(f"expected {count} elements, but {size - position} more bytes follow them")
    edges = np.frombuffer(bounds, np.int64)
    return edges[:-1] + PREFIX_BYTES, edges[1:]


def count_elements(framed: memoryview) -> int | None:
    """Gives None unless the bytes are whole elements."""
    position = count = 0
    while position + PREFIX_BYTES <= len(framed):
        position, count = position + PREFIX_BYTES + _LENGTH.unpack_from(framed, position)[0], count + 1
    return count if position == len(framed) else None


def split_elements(framed: memoryview, count: int) -> list[memoryview]:
    begins, ends = element_spans(framed, count)
    return [framed[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
