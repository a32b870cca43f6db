"""Turns encoded images into the batch of pixels that a port takes."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.decoding import DecodeBudget, invalid_input
from corkage.tensors.image_files import SEND_SMALLER, ImageFile
from corkage.tensors.image_placement import Resize, Size
from corkage.tensors.image_resizing import RESIZABLE, resized
from corkage.tensors.layouts import convert_layout, spell_out
from corkage.tensors.ports import Port
from corkage.tensors.shapes import Dimension, format_shape
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import DATATYPES, NUMPY_TYPES, Array, narrow

_CHANNEL_COUNTS = (3, 1, 4)
_CHANNEL_CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2BGR,
    (1, 4): cv2.COLOR_GRAY2BGRA,
    (3, 1): cv2.COLOR_BGR2GRAY,
    (3, 4): cv2.COLOR_BGR2BGRA,
    (4, 1): cv2.COLOR_BGRA2GRAY,
    (4, 3): cv2.COLOR_BGRA2BGR,
}


class ImageOptions(NamedTuple):
    """A model's settings for encoded images."""

    exif_rotation: bool
    resize: Resize
    fast_decode: bool


def decode_images(tensor: Tensor, port: Port, budget: DecodeBudget, options: ImageOptions) -> tuple[Tensor, Array]:
    """One image per element: BGR, unscaled, and resized to the nearest height and width that the port takes.

    The array has a row for each image, with where it lies in the result: left, top, and its scale across and down.
    """
    if not (axes := image_axes(port)):
        raise invalid_input(
            port.name,
            "Input cannot take encoded images",
            f"Expected: a numeric input with axes N, H, W and 1, 3 or 4 channels; Actual: {port.datatype} {port.shape} "
            f"with layout {port.layout or 'unset'}",
        )
    if tensor.shape[0] == 0 or not axes["N"].accepts(tensor.shape[0]):
        expected = f"{axes['N']} images" if tensor.shape[0] else "at least one image"
        raise invalid_input(port.name, "Invalid input batch size", f"Expected: {expected}; Actual: {tensor.shape[0]}")

    def nearest(size: Size) -> Size:
        return axes["H"].nearest(size[0]), axes["W"].nearest(size[1])

    batch, target, mappings = None, None, []
    for index, encoded in enumerate(checked_elements(tensor)):
        what = f"element {index} of input {short_repr(port.name)}"
        file = ImageFile(encoded, what, budget, exif_rotation=options.exif_rotation)
        if options.fast_decode and (size := file.jpeg_size):
            image = file.pixels(at_least=options.resize.place(size, target or nearest(size))[:2])
        else:
            size = (image := file.pixels()).shape[:2]
        if target is None:
            target, channels = nearest(size), _channels_for(axes["C"], image)
            sizes = {"N": tensor.shape[0], "H": target[0], "W": target[1], "C": channels}
            batch = _empty_batch([sizes[axis] for axis in axes], port.datatype, budget)
            interleaved = convert_layout(batch, "".join(axes), "NHWC")
        sides = zip("HW", nearest(size), target, strict=True)
        if any(axes[axis].high is None and own != first for axis, own, first in sides):
            raise InvalidRequest(
                f"Images differ in size - {what} is {size[1]}x{size[0]} and element 0 is {target[1]}x{target[0]}. "
                "Send them apart, or give the input a fixed height and width to resize them to"
            )
        budget.need_working_memory(_fitting_bytes(image, channels, port.datatype), f"Converting {what}", SEND_SMALLER)
        placement = options.resize.place(size, target)
        try:
            image = _with_channels(_in_expected_depth(image, port.datatype), channels)
            interleaved[index] = np.atleast_3d(resized(image, options.resize.mode, placement, target, port.datatype))
        except (ValueError, KeyError, cv2.error) as error:
            raise InvalidRequest(
                f"Image parsing failed - the pixels of {what} do not suit the model: {error}"
            ) from None
        mappings.append((placement.left, placement.top, placement.width / size[1], placement.height / size[0]))
        del image
    assert batch is not None
    return Tensor.wrap(tensor.name, port.datatype, batch), np.array(mappings, np.float32)


def image_axes(port: Port) -> dict[str, Dimension] | None:
    """The axes by letter, if the port takes images. Without a layout, its shape decides between the usual two."""
    if port.shape.rank != 4 or port.datatype not in NUMPY_TYPES:
        return None
    declared = spell_out(port.layout, 4) or "????"
    spelt_in_full = sorted(declared) == sorted("NHWC")
    for layout in [declared] if spelt_in_full else ["NHWC", "NCHW"]:
        agrees = all(given in ("?", axis) for given, axis in zip(declared, layout, strict=True))
        axes = dict(zip(layout, port.shape.dimensions or (), strict=True))
        # With free sizes everywhere but on axis 1, as in (N,3,-1,-1), the last axis is not the channels.
        planar = not spelt_in_full and layout == "NHWC" and not axes["C"].fixed and port.shape.sizes[1] in (1, 3, 4)
        if agrees and not planar and any(map(axes["C"].accepts, _CHANNEL_COUNTS)):
            return axes
    return None


def _empty_batch(shape: list[int], datatype: str, budget: DecodeBudget) -> Array:
    size = math.prod(shape) * NUMPY_TYPES[datatype].itemsize
    budget.spend(size, f"A batch of images of shape {format_shape(shape)}")
    budget.reserve(size)
    return np.empty(shape, NUMPY_TYPES[datatype])


def _channels_for(allowed: Dimension, image: Array) -> int:
    return next(count for count in (image.shape[2], *_CHANNEL_COUNTS) if allowed.accepts(count))


def _with_channels(image: Array, channels: int) -> Array:
    if image.shape[2] == channels:
        return image
    converted: Array = np.atleast_3d(cv2.cvtColor(image, _CHANNEL_CONVERSIONS[image.shape[2], channels]))
    return converted


def _in_expected_depth(image: Array, datatype: str) -> Array:
    """A model expects values from 0 to 255, unless the file holds floats or the very type of its input."""
    if image.dtype.itemsize == 1 or image.dtype.kind == "f" or image.dtype == NUMPY_TYPES[datatype]:
        return image
    if image.dtype == np.uint16 and image.shape[2] > 1:
        return np.atleast_3d(cv2.convertScaleAbs(image, alpha=255 / 65535))
    # Deep grey is as often a depth map or a scan as a picture, and scaling would ruin those.
    narrow(image, datatype)
    depth = DATATYPES.get(image.dtype, image.dtype)
    raise ValueError(
        f"they are {depth}. Send 8-bit pixels, or keep these as they are with an input of that type. "
        f'On OpenVINO, "precision": "{depth}:{datatype}" makes one'
    )


def _fitting_bytes(image: Array, channels: int, datatype: str) -> int:
    """The image, and each copy of it that may be made at full size."""
    copies = image.itemsize * (image.shape[2] != channels) + 4 * (datatype not in RESIZABLE)
    if image.dtype != NUMPY_TYPES[datatype]:
        # Checking that the values fit takes a further byte for each.
        copies += NUMPY_TYPES[datatype].itemsize + 1
    return int(image.nbytes + image.shape[0] * image.shape[1] * channels * copies)
