"""The named values that may accompany a request or a tensor."""

from collections.abc import Mapping

from corkage.errors import InvalidRequest, short_repr

Parameters = Mapping[str, bool | int | float | str]


def whole_number(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidRequest(
            f"Invalid parameter {key} - Expected: a whole number, 0 or more; Actual: {short_repr(value)}"
        )
    return value
