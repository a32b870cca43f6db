"""How much memory a tensor needs, worked out before any is allocated."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from corkage.tensors.element_types import ElementType

LARGEST_SIZE = 2**64 - 1
# This is the size of a cache line, which also suits every vector instruction.
ALIGNMENT = 64


def byte_size(element_type: ElementType, shape: Sequence[int]) -> int | None:
    """The bytes that the elements need, packed if narrower than a byte.

    Returns None if the element count or the byte count overflows 64 bits.
    """
    count = math.prod(shape)
    size = (count * element_type.bits + 7) // 8
    return size if count <= LARGEST_SIZE and size <= LARGEST_SIZE else None


def padding(position: int, alignment: int) -> int:
    """Bytes from a position up to the next multiple of the alignment."""
    return -position % alignment if alignment else 0


def aligned_buffer(size: int, at_offset: int = 0) -> NDArray[np.uint8]:
    """Uninitialised memory whose byte `at_offset` is aligned."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = padding(block.ctypes.data + at_offset, ALIGNMENT)
    return block[start : start + size]
