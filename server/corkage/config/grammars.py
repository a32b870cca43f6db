"""The small languages inside settings. Each parser raises ValueError with what it expected."""

import math
import re
from typing import Literal, NamedTuple

from corkage.tensors.element_types import STRING, ElementType, find_element_type
from corkage.tensors.image_placement import Resize
from corkage.tensors.layouts import parse_layout
from corkage.tensors.shapes import Dimension, PartialShape

Auto = Literal["auto"]
AUTO: Auto = "auto"
COLOR_FORMATS = ("RGB", "BGR", "GRAY", "NV12", "NV12_2", "I420", "I420_3")

_DIMENSION = re.compile(r"(-1|\d{1,18})(?::(\d{1,18}))?", re.ASCII)


class LayoutChange(NamedTuple):
    """The layout that the client uses, and the one that the model uses."""

    client: str
    model: str


class ColorChange(NamedTuple):
    """The colour format that the client sends, and the one that the model takes."""

    client: str
    model: str


class PrecisionChange(NamedTuple):
    """The element type that the client sends, and the one that the model takes."""

    client: ElementType
    model: ElementType


def _squeezed(value: object) -> str:
    return "".join(str(value).split())


def _items(text: str) -> list[str] | None:
    """The items of `(a,b)` or `[a,b]`."""
    if text[:1] + text[-1:] not in ("()", "[]"):
        return None
    return text[1:-1].removesuffix(",").split(",") if text[1:-1] else []


def parse_dimension(text: str) -> Dimension:
    match = _DIMENSION.fullmatch(text)
    if match and not match[2]:
        return Dimension.of(int(match[1]))
    if match and 0 < int(match[1]) <= int(match[2]):
        return Dimension(int(match[1]), int(match[2]))
    raise ValueError("expected each size to be a number, -1 for any, or a range such as 1:8")


def parse_batch_size(value: object) -> Dimension | Auto | None:
    text = _squeezed(value)
    if text.lower() == AUTO:
        return AUTO
    # In OVMS, 0 means that the model keeps its own batch size.
    return None if text in ("0", "") else parse_dimension(text)


def parse_resize(value: object) -> Resize:
    match _squeezed(value).lower().split(":"):
        case ["stretch" | ""]:
            return Resize()
        case ["letterbox"]:
            return Resize("letterbox")
        case ["crop"]:
            return Resize("crop")
        case ["crop", side] if re.fullmatch(r"[1-9][0-9]{0,4}", side):
            return Resize("crop", int(side))
    raise ValueError("expected stretch, letterbox, crop, or crop:256 to scale the shorter side to 256 first")


def parse_shape(value: object) -> PartialShape | Auto:
    text = _squeezed(value)
    if text.lower() == AUTO:
        return AUTO
    items = _items(text)
    if items is None:
        raise ValueError("expected auto, or sizes in brackets such as (1,3,-1,64:512)")
    return PartialShape(tuple(map(parse_dimension, items)))


def parse_layout_change(value: object) -> LayoutChange:
    client, colon, model = str(value).partition(":")
    return LayoutChange(parse_layout(client), parse_layout(model if colon else client))


def parse_channel_values(value: object) -> tuple[float, ...]:
    text = _squeezed(value)
    try:
        numbers = tuple(map(float, _items(text) or [text]))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise ValueError("expected a number, or one per channel such as [123.7,116.3,103.5]")
    return numbers


def parse_scale(value: object) -> tuple[float, ...]:
    divisors = parse_channel_values(value)
    if 0 in divisors:
        raise ValueError("expected no zero, since pixels are divided by the scale")
    return divisors


def parse_color_change(value: object) -> ColorChange:
    # OVMS puts the client on the right here, and on the left in `layout` and `precision`.
    model, _, client = _squeezed(value).upper().partition(":")
    if model not in COLOR_FORMATS or client not in COLOR_FORMATS:
        raise ValueError(f"expected MODEL:CLIENT such as RGB:BGR, each one of {', '.join(COLOR_FORMATS)}")
    return ColorChange(client, model)


def parse_precision_change(value: object) -> PrecisionChange:
    client, _, model = map(find_element_type, _squeezed(value).partition(":"))
    if not client or not model or STRING in (client, model) or not client.bits or not model.bits:
        raise ValueError("expected CLIENT:MODEL such as UINT8:FP32, each a numeric datatype")
    return PrecisionChange(client, model)
