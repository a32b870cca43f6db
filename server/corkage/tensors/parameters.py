"""The named values that may accompany a request or a tensor."""

from collections.abc import Mapping
from typing import TypeGuard

from corkage.errors import InvalidRequest, short_repr

Parameters = Mapping[str, bool | int | float | str]

SCHEDULING_KEYS = ("priority", "timeout")


def whole_number(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if not is_whole_number(value):
        raise InvalidRequest(
            f"Invalid parameter {key} - Expected: a whole number, 0 or more; Actual: {short_repr(value)}"
        )
    return value


def timeout_in(parameters: Parameters) -> int:
    """The microseconds that a request may wait, or 0 if it does not say."""
    return value if is_whole_number(value := parameters.get("timeout")) else 0


def is_whole_number(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**64
