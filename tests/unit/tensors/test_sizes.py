import openvino as ov
import pytest

from corkage.tensors.element_types import ELEMENT_TYPES
from corkage.tensors.sizes import aligned_buffer, byte_size, padding

M = 2**64 - 1
SIZES = {
    "u1": [([], 1), ([8], 1), ([9], 2), ([3, 3], 2), ([M], M // 8 + 1), ([M - 1], M // 8 + 1), ([2, M], None)],
    "u2": [
        *[([], 1), ([4], 1), ([5], 2), ([3, 3], 3), ([M], M // 4 + 1), ([M - 1], M // 4 + 1)],
        *[([M - 3], M // 4), ([1, 2, M], None)],
    ],
    "u4": [
        ([], 1),
        ([2], 1),
        ([3], 2),
        ([2, 2], 2),
        ([3, 3, 2], 9),
        ([M], M // 2 + 1),
        ([M - 1], M // 2),
        ([2, M], None),
    ],
    "u8": [([], 1), ([8], 8), ([9], 9), ([3, 3], 9), ([M, 3], None)],
    "f64": [
        *[([], 8), ([12], 96), ([M // 8], M - 7), ([2, M // 16], M - 15), ([2, M // 16 - 1], M - 31)],
        ([1, M // 8 - 1, 3], None),
    ],
    "string": [([], 32), ([12], 384), ([M], None), ([0], 0)],
    "f4e2m1": [([0, 3], 0)],
    "i16": [([M, M, 0], 0)],
}


@pytest.mark.parametrize(("name", "shape", "size"), [(name, *row) for name, rows in SIZES.items() for row in rows])
def test_byte_sizes(name, shape, size):
    assert byte_size(ELEMENT_TYPES[name], shape) == size


def test_every_openvino_type_has_its_width():
    types = {name: kind for name in dir(ov.Type) if isinstance(kind := getattr(ov.Type, name), ov.Type)}
    assert {name: kind.bitwidth for name, kind in types.items()} == {k.name: k.bits for k in ELEMENT_TYPES.values()}


@pytest.mark.parametrize(
    ("position", "alignment", "expected"),
    [
        *[(0, 0, 0), (20, 0, 0), (0, 64, 0), (20, 64, 44), (64, 64, 0), (65, 64, 63), (128, 64, 0), (130, 64, 62)],
        *[(0, 100, 0), (63, 100, 37), (130, 100, 70)],
    ],
)
def test_padding(position, alignment, expected):
    assert padding(position, alignment) == expected


@pytest.mark.parametrize("offset", [0, 1, 63, 157])
def test_a_buffer_is_aligned_where_asked(offset):
    buffer = aligned_buffer(200, offset)
    assert (buffer.size, (buffer.ctypes.data + offset) % 64) == (200, 0)
