"""Flattens a model's rt_info, which REST nests, into the flat map that gRPC has for it."""

from collections.abc import Iterator
from typing import Any


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
