"""Reads the pixels of a JPEG, PNG, WebP, TIFF or BMP file, upright and in BGR order."""

import io
from contextlib import suppress

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile, jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from corkage.errors import InvalidRequest, TooLarge
from corkage.tensors.decoding import NO_BASE64, DecodeBudget, looks_like_base64
from corkage.tensors.image_placement import Size
from corkage_client.wire.datatypes import Array

MAX_PIXELS = 2**26
# `Image.open` would apply the pixel limit of whatever program hosts the server, in place of ours.
_HEADER_READERS = (jpeg_factory, PngImageFile, WebPImageFile, TiffImageFile, BmpImageFile)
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
_REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
SEND_SMALLER = "send a smaller image"


class ImageFile:
    """An encoded image whose header has been read and charged to the budget. `what` names it in errors."""

    def __init__(self, encoded: memoryview, what: str, budget: DecodeBudget, *, exif_rotation: bool) -> None:
        self._encoded, self._what = encoded, what
        self._header = header = _header(encoded, what)
        if (pixels := header.width * header.height) > MAX_PIXELS:
            raise TooLarge(
                f"Image too large - {what} is {header.width}x{header.height}; the limit is {MAX_PIXELS} pixels"
            )
        budget.spend(pixels * len(header.getbands()), f"Decoding {what}")
        # A palette or transparency can become four channels, and each may turn out to have 16 bits.
        channels = len(header.getbands()) if header.mode in ("1", "L", "RGB", "I;16") else 4
        budget.need_working_memory(2 * pixels * channels, f"Decoding {what}", SEND_SMALLER)
        # Both libraries turn a TIFF upright themselves.
        orientation = _orientation(header) if exif_rotation and header.format != "TIFF" else 1
        self._turn = _ORIENTATIONS.get(orientation, (False, 1, 1))

    @property
    def jpeg_size(self) -> Size | None:
        """The upright size, if this is a JPEG. No other kind of file can be decoded at a reduced size."""
        width, height = self._header.size
        is_jpeg = isinstance(self._header, JpegImageFile)
        return ((width, height) if self._turn[0] else (height, width)) if is_jpeg else None

    def as_rgb(self) -> Image.Image:
        """As Pillow decodes it, for a model whose own preprocessing is known to use that."""
        try:
            image = self._header.convert("RGB")
        except Exception:  # Pillow's readers raise many kinds of error on a damaged file.
            raise self._damaged() from None
        swap, rows, columns = self._turn
        if self._turn == (False, 1, 1):
            return image
        pixels = np.asarray(image)
        return Image.fromarray((pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns])

    def _damaged(self) -> InvalidRequest:
        return InvalidRequest(f"Image parsing failed - {self._what} is a damaged or cut-off {self._header.format} file")

    def pixels(self, at_least: Size | None = None) -> Array:
        """With `at_least`, a JPEG comes at a half, a quarter or an eighth of its size, if that is still as large."""
        flags = cv2.IMREAD_UNCHANGED
        if at_least and (size := self.jpeg_size):
            factors = [each for each in _REDUCED if all(map(_may_reduce, size, at_least, [each] * 2))]
            if factors:
                flags = _REDUCED[max(factors)] | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
        try:
            image = _pixels(self._encoded, self._header, flags)
        except (cv2.error, OSError, ValueError):
            image = None
        if image is None:
            raise self._damaged()
        image, (swap, rows, columns) = np.atleast_3d(image), self._turn
        return (image.swapaxes(0, 1) if swap else image)[::rows, ::columns]


def _may_reduce(side: int, wanted: int, factor: int) -> bool:
    """A side is rounded up to a multiple of the factor, which must not move the result by a quarter of a pixel."""
    return side >= factor * wanted and (-side % factor) * wanted / side < 0.25


def _header(encoded: memoryview, what: str) -> Image.Image:
    file = io.BytesIO(encoded)
    for read in _HEADER_READERS:
        # Pillow's readers raise many kinds of error on another format or a damaged header.
        with suppress(Exception):
            file.seek(0)
            return read(file)
    if looks_like_base64(bytes(encoded[:200]).decode("latin-1")):
        raise InvalidRequest(f"Image parsing failed - {what} is base64. {NO_BASE64}")
    raise InvalidRequest(f"Image parsing failed - {what} is not a JPEG, PNG, WebP, TIFF or BMP file")


def _pixels(encoded: memoryview, header: Image.Image, flags: int) -> Array | None:
    pixels: Array | None
    if isinstance(header, TiffImageFile) and header.has_transparency_data and max(header.tag_v2[BITSPERSAMPLE]) <= 8:
        # OpenCV would multiply these colours by their alpha.
        pixels = cv2.cvtColor(np.asarray(header.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    else:
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    return pixels


def _orientation(header: Image.Image) -> int:
    try:
        # The base class's method, since the PNG reader's own decodes the whole image.
        return int(Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with damaged EXIF data as it lies, too.
        return 1
