"""A model's layouts and preprocessing in NumPy, so that the reference does not share OpenVINO's way of doing them."""

import numpy as np

from corkage.config.fields import EVERY_PORT
from corkage.config.grammars import ColorChange, LayoutChange
from corkage.config.kind_settings import TensorSettings
from corkage.tensors.layouts import spell_out
from corkage.tensors.ports import Port
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

_GREY_FROM_RGB = (0.299, 0.587, 0.114)
# ITU-R BT.601, for Y from 16 and for U and V around 128.
_RGB_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])


def mixes_colors(settings: TensorSettings) -> bool:
    """Whether the colour conversion mixes channels. That rounds each pixel, and correct versions may round apart."""
    return bool(settings.color_format and not {*settings.color_format} <= {"RGB", "BGR"})


def layout_change(settings: TensorSettings, port: Port, *, is_input: bool) -> LayoutChange:
    names = [*port.names, EVERY_PORT] if is_input else port.names
    unchanged = LayoutChange(port.layout, port.layout)
    return next((settings.layout[name] for name in names if name in settings.layout), unchanged)


def model_input(planes: list[Array], port: Port, settings: TensorSettings) -> Array:
    """Turns what a client sends into what the unmodified model takes at this port. Only YUV has several planes."""
    values, (layout, model_layout) = planes[0], layout_change(settings, port, is_input=True)
    if colors := settings.color_format:
        if colors.client.startswith(("NV12", "I420")):
            values, layout = _rgb_from_yuv(planes, colors.client), "NHWC"
            colors = colors._replace(client="RGB")
        values = _in_colors(values, colors, _channel_axis(layout, values))
    if settings.precision:
        values = _cast(values, NUMPY_TYPES[settings.precision.model.datatype])
    for numbers, apply in ((settings.mean, np.subtract), (settings.scale, np.divide)):
        if numbers:
            later_axes = values.ndim - 1 - _channel_axis(layout, values) if len(numbers) > 1 else 0
            values = apply(values, np.array(numbers, values.dtype).reshape(-1, *[1] * later_axes)).reshape(values.shape)
    return _cast(rearranged(values, layout, model_layout), NUMPY_TYPES[port.datatype])


def rearranged(values: Array, source: str, target: str) -> Array:
    """Transposes between layouts. Axes that both layouts name move to their places; the others keep their order."""
    if source == target:
        return values
    source, target = spell_out(source, values.ndim) or "", spell_out(target, values.ndim) or ""
    shared = set(source) & set(target) - {"?"}
    others = (axis for axis, letter in enumerate(source) if letter not in shared)
    return values.transpose([source.index(letter) if letter in shared else next(others) for letter in target])


def _channel_axis(layout: str, values: Array) -> int:
    return (spell_out(layout, values.ndim) or "").index("C")


def _in_colors(pixels: Array, colors: ColorChange, axis: int) -> Array:
    if colors.client == colors.model:
        return pixels
    if colors.model != "GRAY":
        return np.flip(pixels, axis)
    weights = _GREY_FROM_RGB if colors.client == "RGB" else _GREY_FROM_RGB[::-1]
    return _rounded_like(np.expand_dims(np.tensordot(pixels, weights, (axis, 0)), axis), pixels)


def _rgb_from_yuv(planes: list[Array], color_format: str) -> Array:
    rows, height, width, _ = planes[0].shape
    if len(planes) == 1:
        height = height * 2 // 3
        luma, chroma = planes[0][:, :height], planes[0][:, height:]
        if color_format == "NV12":
            chroma = chroma.reshape(rows, height // 2, width // 2, 2)
        else:
            chroma = np.moveaxis(chroma.reshape(rows, 2, height // 2, width // 2), 1, -1)
    else:
        luma, chroma = planes[0], np.concatenate(planes[1:], -1)
    yuv = np.concatenate([luma, chroma.repeat(2, 1).repeat(2, 2)], -1) - np.array([16.0, 128, 128])
    return _rounded_like(np.clip(yuv @ _RGB_FROM_YUV.T, 0, 255), planes[0])


def _rounded_like(values: Array, original: Array) -> Array:
    return (np.floor(values + 0.5) if original.dtype.kind in "iu" else values).astype(original.dtype)


def _cast(values: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype.kind in "iu" and values.dtype.kind not in "iub":
        limits = np.iinfo(dtype.name)
        values = np.clip(values, limits.min, limits.max)
    return values.astype(dtype, order="C", copy=False)
