"""Scales an image's pixels to their placement."""

import math

import cv2
import numpy as np
from PIL import Image

from corkage.tensors.image_placement import ImagePlacement, Size
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array, narrow

RESIZABLE = frozenset({"UINT8", "UINT16", "INT16", "FP32", "FP64"})
_LETTERBOX_GREY = 114


def resized(image: Array, mode: str, placement: ImagePlacement, target: Size, datatype: str) -> Array:
    """Pixels that fit the datatype, in an array of any type. Raises ValueError if they do not fit."""
    if mode == "stretch":
        return _stretch(image, target, datatype)
    return narrow((_crop if mode == "crop" else _letterbox)(image, placement, target), datatype)


def _stretch(image: Array, target: Size, datatype: str) -> Array:
    """The cast comes before resizing, as in OVMS. A float input then gets pixels that were never rounded."""
    if image.shape[:2] == target:
        return narrow(image, datatype)
    dtype = NUMPY_TYPES[datatype if datatype in RESIZABLE else "FP32"]
    if image.dtype == np.uint8 and dtype != np.uint8 and datatype not in ("INT8", "BOOL"):
        # Casting a whole photograph costs far more than resizing it, and the filter reads only a few of its rows.
        widened = np.empty(image.shape, dtype)
        for row in rows_that_are_read(len(image), target[0]):
            widened[row] = image[row]
    else:
        widened = narrow(image, datatype).astype(dtype, copy=False)
    stretched: Array = cv2.resize(widened, target[::-1], interpolation=cv2.INTER_LINEAR)
    return stretched if datatype in RESIZABLE or datatype in FLOATS else np.rint(stretched)


def rows_that_are_read(height: int, new_height: int) -> list[int]:
    """A bilinear filter reads the two rows around each new row's centre, which OpenCV works out in FP32."""
    centres, slack = (np.arange(new_height) + 0.5) * (height / new_height) - 0.5, height * 1e-6
    around = np.floor([centres - slack, centres + slack])[:, None] + [[0], [1]]
    rows: list[int] = np.unique(np.clip(around, 0, height - 1)).astype(int).tolist()
    return rows


def _crop(image: Array, placement: ImagePlacement, target: Size) -> Array:
    """Pillow's filter averages over all the pixels that it drops. Only the part that is kept goes through it."""

    def window(size: int, scaled: int, corner: int, kept: int) -> tuple[slice, float, float]:
        begin, end, reach = -corner * size / scaled, (kept - corner) * size / scaled, math.ceil(size / scaled) + 1
        first = max(0, int(begin) - reach)
        return slice(first, math.ceil(end) + reach), begin - first, end - first

    rows, top, bottom = window(image.shape[0], placement.height, placement.top, target[0])
    columns, left, right = window(image.shape[1], placement.width, placement.left, target[1])
    # Each channel goes alone, since Pillow would multiply colours by their alpha, and has no deep colour.
    planes = np.moveaxis(image[rows, columns], 2, 0)
    dtype = np.uint8 if image.dtype == np.uint8 else np.float32
    arguments = target[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)
    cropped = np.dstack([np.asarray(Image.fromarray(np.array(each, dtype)).resize(*arguments)) for each in planes])
    return cropped if image.dtype.kind == "f" else np.rint(cropped).astype(image.dtype)


def _letterbox(image: Array, placement: ImagePlacement, target: Size) -> Array:
    height, width, top, left = placement
    grey = _LETTERBOX_GREY * (257 if image.dtype == np.uint16 else 1)
    boxed = np.full((*target, image.shape[2]), grey, image.dtype)
    scaled = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    boxed[top : top + height, left : left + width] = np.atleast_3d(scaled)
    return boxed
