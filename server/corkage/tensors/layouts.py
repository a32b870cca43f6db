"""Layouts name the axes of a tensor: `NCHW`, `N?HWC`, `N...C`."""

import re

from corkage_client.wire.datatypes import Array

_LAYOUT = re.compile(r"[NCHWD?]*(\.\.\.)?[NCHWD?]*")


def parse_layout(text: str) -> str:
    layout = text.replace(" ", "").upper()
    if not layout or not _LAYOUT.fullmatch(layout) or any(layout.count(letter) > 1 for letter in "NCHWD"):
        raise ValueError("a layout has the letters N, C, H, W and D at most once each, any '?', and at most one '...'")
    return layout


def spell_out(layout: str, rank: int) -> str | None:
    """The layout with one character per axis, and '?' for unnamed axes. Returns None if it cannot have that rank."""
    spelt = (layout or "...").replace("...", "?" * (rank - len(layout.replace("...", ""))))
    return spelt if len(spelt) == rank else None


def convert_layout(array: Array, source: str, target: str) -> Array:
    """A view of an array in layout `source`, with its axes in the order of `target`.

    The elements move when the view is next copied, so a conversion costs no pass of its own.
    """
    if sorted(source) != sorted(target) or len(set(source)) != array.ndim:
        raise ValueError(f"cannot convert {array.ndim} axes from {source} to {target}")
    return array.transpose([source.index(axis) for axis in target])
