import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corkage.tensors.image_placement import Resize
from corkage.tensors.image_resizing import resized, rows_that_are_read


@given(st.integers(1, 70_000), st.integers(1, 700))
def test_the_filter_reads_no_row_that_is_left_out(height, new_height):
    """Those rows are never written, so they may hold anything."""
    column = np.full((height, 2), np.nan, "f")
    column[rows_that_are_read(height, new_height)] = 1
    assert not np.isnan(cv2.resize(column, (1, new_height))).any()


@given(st.tuples(*[st.integers(1, 300)] * 2), st.tuples(*[st.integers(1, 40)] * 2), st.sampled_from([1, 3, 4]))
def test_stretching_gives_the_very_pixels_of_casting_the_whole_image_first(source, target, channels):
    image = np.random.default_rng(0).integers(0, 256, (*source, channels), np.uint8)
    for datatype, dtype in (("FP32", "f"), ("FP64", "d"), ("INT16", "h")):
        actual = resized(image, "stretch", Resize().place(source, target), target, datatype)
        assert np.array_equal(np.atleast_3d(actual), np.atleast_3d(cv2.resize(image.astype(dtype), target[::-1])))


@given(st.tuples(*[st.integers(1, 300)] * 2), st.tuples(*[st.integers(1, 40)] * 2), st.sampled_from([0, 1, 50]))
def test_a_crop_is_full_and_a_letterbox_holds_the_whole_image(source, target, shorter_side):
    white = np.full((*source, 1), 255, np.uint8)
    crop, box = Resize("crop", shorter_side).place(source, target), Resize("letterbox").place(source, target)
    assert np.array_equal(resized(white, "crop", crop, target, "UINT8"), np.full((*target, 1), 255))
    assert (resized(white, "letterbox", box, target, "UINT8") == 255).sum() == box.height * box.width
    assert target[0] == box.height or target[1] == box.width
