"""One column that a model takes: its type, its categories, and values to try it with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from corkage.errors import InvalidRequest, short_repr
from corkage.servables.python.declarations import ANY_DATATYPE, CATEGORY, DATE
from corkage_client.wire.datatypes import Array

_LARGEST_EXACT_FLOAT = 2**53
_MOST_SAMPLES = 16


def is_missing(value: Any) -> bool:
    # Only NaN and NaT differ from themselves, and pandas' own mark cannot even be compared.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


class CategoryCodes:
    """The place of each category among those of the training, which is what a tree has learnt."""

    def __init__(self, categories: Sequence[Any]) -> None:
        self.categories = list(categories)
        self._codes = {category: code for code, category in enumerate(categories)}

    def of(self, name: str, values: Iterable[Any]) -> Array:
        """A missing value is NaN."""
        codes = self._codes
        return np.array(
            [
                codes[each] if each in codes else np.nan if is_missing(each) else self.unseen(name, each)
                for each in values
            ],
            np.float64,
        )

    def unseen(self, name: str, value: Any) -> float:
        known = short_repr(self.categories)
        raise InvalidRequest(f"Invalid input value - Expected: one of {known}; Actual: {short_repr(value)} in {name!r}")


@dataclass(frozen=True)
class Feature:
    datatype: str
    samples: Sequence[Any]
    # The model gets this for an empty category.
    missing: Any = np.nan
    codes: CategoryCodes | None = None
    # Some code parses its dates itself, and knows their format better.
    is_left_as_text: bool = False

    @classmethod
    def with_categories(cls, categories: Iterable[Any], codes: CategoryCodes | None = None) -> "Feature":
        listed = [each.item() if isinstance(each, np.bool_ | np.number) else each for each in categories]
        known = [each for each in listed if not is_missing(each)]
        samples = known[:: len(known) // _MOST_SAMPLES + 1]
        if any(isinstance(each, str) for each in known):
            # Where the empty text is a category itself, it cannot also stand for a missing one.
            missing = None if any(each is None for each in listed) else np.nan
            return cls("BYTES" if "" in known else CATEGORY, list(map(str, samples)), missing, codes)
        if any(isinstance(each, date | np.datetime64) for each in known):
            return cls(DATE, list(map(str, samples)), codes=codes)
        if known and len(known) == len(listed) and all(type(each) is bool for each in known):
            return cls("BOOL", samples, codes=codes)
        # In FP64, 0.1 would be another number than the category that a column of FP32 has left.
        fractions = [each for each in known if type(each) is float and float(f"{each:.9g}") != each]
        if fractions and all(abs(each) < 1e38 and float(np.float32(each)) == each for each in fractions):
            return cls("FP32", samples, codes=codes)
        has_long_ids = any(type(each) is int and abs(each) > _LARGEST_EXACT_FLOAT for each in known)
        return cls("INT64" if has_long_ids else "FP64", samples or NUMBERS.samples, codes=codes)

    def as_trained(self, name: str, values: Array) -> Any:
        """The values of a request as they would be in the owner's own table."""
        is_open_text = self.datatype == ANY_DATATYPE and values.dtype == object
        if self.datatype == CATEGORY or self.is_left_as_text or is_open_text:
            return np.where(values == "", self.missing, values)
        return _dates(name, values) if self.datatype == DATE else values


NUMBERS = Feature("FP64", (1.0, 0.5, 3.0, 42.0, 2.0, 0.03, 1250.0, 7.0, 19.5, 260.0, 4.0))
BOOLEANS = Feature("BOOL", (True, False, False))
DATES = Feature(DATE, ("2024-03-05", "2019-11-10", "2026-07-12", "2021-01-02", "2023-08-06"))
TEXTS = Feature("BYTES", ("a good wine", "the price is too high", "red", "not on Sundays", "one more for the people"))
NAMES = Feature(CATEGORY, TEXTS.samples)


def _dates(name: str, texts: Array) -> Any:
    import pandas as pd

    try:
        dates = pd.to_datetime(texts, format="ISO8601")
        # One column has one zone. Whatever is done with several would depend on the other rows of a batch.
        if dates.dtype.kind == "M" and len({pd.Timestamp(each).utcoffset() for each in set(texts) - {""}}) < 2:
            return dates
    except ValueError:
        pass
    expected = "dates such as 2024-03-05 or 2024-03-05T14:30:00, all with the same zone or none"
    raise InvalidRequest(f"Invalid input value - Expected: {expected}; Actual: {short_repr([*texts[:9]])} in {name!r}")
