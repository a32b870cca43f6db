"""Scales 8-bit pixels as PyTorch does on a CPU, to the last bit.

It has Pillow's filters, with weights of only 16 bits. That changes few pixels, yet moves DETR's scores by 0.02.
"""

import math

import numpy as np
from PIL import Image

from corkage_client.wire.datatypes import Array

# Each filter reaches this many pixels to either side.
REACH = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2}
# The weights of this many new rows make one small, dense matrix.
_BLOCK_ROWS = 16


def resized_as_in_torch(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """Across and then down, with rounding after each."""
    for side in size:
        image = image.transpose(Image.Transpose.TRANSPOSE)
        if side != image.height:
            image = Image.fromarray(_with_rows(np.asarray(image), side, resample))
    return image


def _with_rows(pixels: Array, count: int, resample: Image.Resampling) -> Array:
    starts, weights = _weights(len(pixels), count, resample)
    bits = next((each for each in range(22) if int(0.5 + weights.max() * 2 ** (each + 1)) >= 2**15), 22)
    # Floats multiply quickly, and are exact while the sums stay below 2**24 or 2**53.
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.float32 if bits <= 15 else np.float64)
    flat, taps = pixels.reshape(len(pixels), -1), np.arange(weights.shape[1])
    result = np.empty((count, flat.shape[1]), np.uint8)
    for first in range(0, count, _BLOCK_ROWS):
        own = starts[first : first + _BLOCK_ROWS]
        band = np.zeros((len(own), own[-1] - own[0] + len(taps)), whole.dtype)
        np.put_along_axis(band, own[:, None] - own[0] + taps, whole[first : first + len(own)], 1)
        window = flat[own[0] : own[0] + band.shape[1]].astype(whole.dtype)
        sums = (band[:, : len(window)] @ window).astype(np.int32)
        result[first : first + len(own)] = ((sums + 2 ** (bits - 1)) >> bits).clip(0, 255)
    return result.reshape(count, *pixels.shape[1:])


def _weights(old: int, new: int, resample: Image.Resampling) -> tuple[Array, Array]:
    """For each new row, the first old row that counts, and the weights from there on."""
    spread = max(old / new, 1)
    reach, centres = REACH[resample] * spread, old / new * (np.arange(new) + 0.5)
    starts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    places = starts[:, None] + np.arange(2 * math.ceil(reach) + 1)
    away = np.abs((places - centres[:, None] + 0.5) * (1 / spread))
    if resample is Image.Resampling.BILINEAR:
        weights = 1 - away
    else:
        weights = np.where(away < 1, (1.5 * away - 2.5) * away * away + 1, ((-0.5 * away + 2.5) * away - 4) * away + 2)
    ends = np.minimum((centres + reach + 0.5).astype(np.int64), old)
    weights = np.where((away < REACH[resample]) & (places < ends[:, None]), weights, 0)
    return starts, weights / weights.sum(1, keepdims=True)
