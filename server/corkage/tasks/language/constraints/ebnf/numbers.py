"""Regular expressions for the numbers within bounds."""

import math

_FRACTION_AND_EXPONENT = r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# Beyond this, a bound that was written with a point or an exponent has been rounded.
_LARGEST_BOUND = 2**53


def numbers_from(low: float) -> str:
    """Only the sign is certain, since an exponent can bring any digits within any bounds."""
    return f"{'-?' * (low < 0)}(0|[1-9][0-9]*){_FRACTION_AND_EXPONENT}"


def integers_between(low: float, high: float) -> str | None:
    """Both bounds are included, and may be infinite. It gives None if there is no such integer."""
    first = None if low < -_LARGEST_BOUND else math.ceil(min(low, _LARGEST_BOUND))
    last = None if high > _LARGEST_BOUND else math.floor(max(high, -_LARGEST_BOUND))
    options = _naturals(max(first or 0, 0), last)
    options += [f"-{each}" for each in _naturals(max(-(last or 0), 1), None if first is None else -first)]
    return "|".join(options) or None


def _naturals(first: int, last: int | None) -> list[str]:
    if last is None:
        digits = len(str(first))
        return [*_naturals(first, 10**digits - 1), f"[1-9][0-9]{{{digits},}}"]
    options = []
    while first <= last:
        free = 0
        while first and first % 10 ** (free + 1) == 0 and first + 10 ** (free + 1) - 1 <= last:
            free += 1
        options.append(f"{first // 10**free}[0-9]{{{free}}}")
        first += 10**free
    return options
