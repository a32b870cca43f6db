from itertools import product

import numpy as np
import pytest

from corkage.tensors.layouts import convert_layout, parse_layout, spell_out
from corkage_client.wire.datatypes import NUMPY_TYPES

PLANAR_SHAPES = [
    *[(batch, channels, *space) for batch in (1, 3) for channels in (3, 7) for space in ((60, 80), (10, 20, 30))],
    *[(1, 1, 10, 10), (1, 2, 100, 100), (1, 3, 224, 224)],
]


@pytest.mark.parametrize("datatype", NUMPY_TYPES)
def test_every_element_keeps_its_logical_index(datatype):
    random = np.random.default_rng(0)
    for shape in PLANAR_SHAPES:
        layouts = ("NCHW", "NHWC") if len(shape) == 4 else ("NCDHW", "NDHWC")
        sizes = dict(zip(layouts[0], shape, strict=True))
        index = {axis: random.integers(size, size=500) for axis, size in sizes.items()}
        for source, target in product(layouts, repeat=2):
            data = random.integers(0, 2 if datatype == "BOOL" else 100, [sizes[axis] for axis in source])
            data = data.astype(NUMPY_TYPES[datatype])
            moved = convert_layout(data, source, target).copy(order="C")
            assert moved.shape == tuple(sizes[axis] for axis in target)
            assert np.array_equal(moved[*(index[axis] for axis in target)], data[*(index[axis] for axis in source)])


def test_declaring_another_layout_moves_nothing_and_rules_the_next_conversion():
    data = np.arange(24).reshape(1, 2, 3, 4)
    assert convert_layout(data, "NHWC", "NHWC").tobytes() == data.tobytes()
    assert convert_layout(data, "NCHW", "NHWC").shape == (1, 3, 4, 2)
    assert convert_layout(data, "NHWC", "NCHW").shape == (1, 4, 2, 3)


@pytest.mark.parametrize(
    ("text", "rank", "spelt"),
    [("n hwc", 4, "NHWC"), ("N...", 3, "N??"), ("N...HWC", 5, "N?HWC"), ("...", 0, ""), ("NCHW", 3, None)],
)
def test_spelling(text, rank, spelt):
    assert spell_out(parse_layout(text), rank) == spelt


@pytest.mark.parametrize("text", ["", "NNHW", "NXHW", "N......", "N..C", "...N..."])
def test_malformed_layouts(text):
    with pytest.raises(ValueError, match="a layout has"):
        parse_layout(text)
