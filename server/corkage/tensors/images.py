"""Decodes JPEG, PNG, WebP, TIFF and BMP elements into the batch of pixels that a port takes."""

import io
from contextlib import suppress

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from corkage.errors import InvalidRequest, TooLarge, short_repr
from corkage.tensors.decoding import DecodeBudget, invalid_input
from corkage.tensors.layouts import convert_layout, spell_out
from corkage.tensors.ports import Port
from corkage.tensors.shapes import Dimension, format_shape
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import DATATYPES, FLOATS, NUMPY_TYPES, Array, narrow

MAX_PIXELS = 2**26
# `Image.open` would apply the pixel limit of whatever program hosts the server, in place of ours.
_HEADER_READERS = (jpeg_factory, PngImageFile, WebPImageFile, TiffImageFile, BmpImageFile)
_CHANNEL_COUNTS = (3, 1, 4)
_CHANNEL_CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2BGR,
    (1, 4): cv2.COLOR_GRAY2BGRA,
    (3, 1): cv2.COLOR_BGR2GRAY,
    (3, 4): cv2.COLOR_BGR2BGRA,
    (4, 1): cv2.COLOR_BGRA2GRAY,
    (4, 3): cv2.COLOR_BGRA2BGR,
}
# Each EXIF orientation is turned upright by swapping the axes or not, and then by these steps over rows and columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_ADVICE = "send a smaller image"
_RESIZABLE = frozenset({"UINT8", "UINT16", "INT16", "FP32", "FP64"})


def decode_images(tensor: Tensor, port: Port, budget: DecodeBudget, *, exif_rotation: bool) -> Tensor:
    """One image per element: BGR, unscaled, and resized to the nearest height and width that the port takes."""
    layout = _image_layout(port)
    axes = dict(zip(layout, port.shape.dimensions or (), strict=True))
    if tensor.shape[0] == 0 or not axes["N"].accepts(tensor.shape[0]):
        expected = f"{axes['N']} images" if tensor.shape[0] else "at least one image"
        raise invalid_input(port.name, "Invalid input batch size", f"Expected: {expected}; Actual: {tensor.shape[0]}")

    batch = None
    for index, encoded in enumerate(checked_elements(tensor)):
        what = f"element {index} of input {short_repr(port.name)}"
        image = _decode(encoded, what, budget, exif_rotation)
        if batch is None:
            sizes = {"N": tensor.shape[0], "C": _channels_for(axes["C"], image)}
            sizes |= {"H": axes["H"].nearest(image.shape[0]), "W": axes["W"].nearest(image.shape[1])}
            shape, dtype = [sizes[axis] for axis in layout], NUMPY_TYPES[port.datatype]
            budget.spend(int(np.prod(shape)) * dtype.itemsize, f"A batch of images of shape {format_shape(shape)}")
            budget.reserve(int(np.prod(shape)) * dtype.itemsize)
            batch = np.empty(shape, dtype)
            interleaved = convert_layout(batch, layout, "NHWC")
        for axis, size in zip("HW", image.shape, strict=False):
            if axes[axis].high is None and axes[axis].nearest(size) != sizes[axis]:
                raise InvalidRequest(
                    f"Images differ in size - {what} is {image.shape[1]}x{image.shape[0]} and element 0 is "
                    f"{sizes['W']}x{sizes['H']}. Send them apart, or give the model a fixed `shape` to resize them to"
                )
        budget.need_working_memory(_fitting_bytes(image, sizes["C"], port.datatype), f"Converting {what}", _ADVICE)
        interleaved[index] = _fit(image, interleaved.shape[1:], port.datatype, what)
        del image
    assert batch is not None
    return Tensor.wrap(tensor.name, port.datatype, batch)


def _image_layout(port: Port) -> str:
    """The port's layout if it has one, else whichever of the usual two its shape allows."""
    declared = spell_out(port.layout, 4) or "????"
    spelt_in_full = sorted(declared) == sorted("NHWC")
    for layout in [declared] if spelt_in_full else ["NHWC", "NCHW"]:
        agrees = all(given in ("?", axis) for given, axis in zip(declared, layout, strict=True))
        channels = (port.shape.dimensions or ())[layout.index("C")]
        # With free sizes everywhere but on axis 1, as in (N,3,-1,-1), the last axis is not the channels.
        planar = not spelt_in_full and layout == "NHWC" and not channels.fixed and port.shape.sizes[1] in (1, 3, 4)
        if agrees and not planar and any(map(channels.accepts, _CHANNEL_COUNTS)) and port.datatype in NUMPY_TYPES:
            return layout
    raise invalid_input(
        port.name,
        "Input cannot take encoded images",
        f"Expected: a numeric input with axes N, H, W and 1, 3 or 4 channels; Actual: {port.datatype} {port.shape} "
        f"with layout {port.layout or 'unset'}",
    )


def _decode(encoded: memoryview, what: str, budget: DecodeBudget, exif_rotation: bool) -> Array:
    header = _header(encoded, what)
    if header.width * header.height > MAX_PIXELS:
        raise TooLarge(f"Image too large - {what} is {header.width}x{header.height}; the limit is {MAX_PIXELS} pixels")
    budget.spend(header.width * header.height * len(header.getbands()), f"Decoding {what}")
    # A palette or transparency can become four channels, and each may turn out to have 16 bits.
    channels = len(header.getbands()) if header.mode in ("1", "L", "RGB", "I;16") else 4
    budget.need_working_memory(2 * header.width * header.height * channels, f"Decoding {what}", _ADVICE)
    try:
        image = _pixels(encoded, header)
    except (cv2.error, OSError, ValueError):
        image = None
    if image is None:
        raise InvalidRequest(f"Image parsing failed - {what} is a damaged or cut-off {header.format} file")
    image = np.atleast_3d(image)
    # Both libraries turn a TIFF upright themselves.
    if exif_rotation and header.format != "TIFF" and (turn := _ORIENTATIONS.get(_orientation(header))):
        swap, rows, columns = turn
        image = (image.swapaxes(0, 1) if swap else image)[::rows, ::columns]
    return image


def _header(encoded: memoryview, what: str) -> Image.Image:
    file = io.BytesIO(encoded)
    for read in _HEADER_READERS:
        # Pillow's readers raise many kinds of error on another format or a damaged header.
        with suppress(Exception):
            file.seek(0)
            return read(file)
    raise InvalidRequest(f"Image parsing failed - {what} is not a JPEG, PNG, WebP, TIFF or BMP file")


def _pixels(encoded: memoryview, header: Image.Image) -> Array | None:
    pixels: Array | None
    if isinstance(header, TiffImageFile) and header.has_transparency_data and max(header.tag_v2[BITSPERSAMPLE]) <= 8:
        # OpenCV would multiply these colours by their alpha.
        pixels = cv2.cvtColor(np.asarray(header.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    else:
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    return pixels


def _orientation(header: Image.Image) -> int:
    try:
        # The base class's method, since the PNG reader's own decodes the whole image.
        return int(Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with damaged EXIF data as it lies, too.
        return 1


def _channels_for(allowed: Dimension, image: Array) -> int:
    return next(count for count in (image.shape[2], *_CHANNEL_COUNTS) if allowed.accepts(count))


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
        f'they are {depth}. Send 8-bit pixels, or keep these as they are with "precision": "{depth}:{datatype}"'
    )


def _fitting_bytes(image: Array, channels: int, datatype: str) -> int:
    """The image, and each copy of it that `_fit` makes at full size."""
    copies = image.itemsize * (image.shape[2] != channels) + 4 * (datatype not in _RESIZABLE)
    if image.dtype != NUMPY_TYPES[datatype]:
        # Checking that the values fit takes a further byte for each.
        copies += NUMPY_TYPES[datatype].itemsize + 1
    return int(image.nbytes + image.shape[0] * image.shape[1] * channels * copies)


def _fit(image: Array, shape: tuple[int, ...], datatype: str, what: str) -> Array:
    height, width, channels = shape
    try:
        image = _in_expected_depth(image, datatype)
        if image.shape[2] != channels:
            image = cv2.cvtColor(image, _CHANNEL_CONVERSIONS[image.shape[2], channels])
        # The cast comes before resizing, as in OVMS. A float input then gets pixels that were never rounded.
        image = narrow(image, datatype)
        if image.shape[:2] != (height, width):
            workable = image if datatype in _RESIZABLE else image.astype(np.float32)
            image = cv2.resize(workable, (width, height), interpolation=cv2.INTER_LINEAR)
            if datatype not in _RESIZABLE and datatype not in FLOATS:
                image = np.rint(image)
    except (ValueError, KeyError, cv2.error) as error:
        raise InvalidRequest(f"Image parsing failed - the pixels of {what} do not suit the model: {error}") from None
    return image.reshape(shape)
