"""The ways in which a model takes its rows: as named columns, as one matrix, or as whatever columns are sent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from corkage.servables.libraries.features import NUMBERS, Feature
from corkage.servables.libraries.predictor import Arrays, Declarations
from corkage.servables.python.declarations import ANY_DATATYPE, CATEGORY, DATE
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

_USUAL_ROWS, _MOST_ODD_COLUMNS = 12, 64
_EMPTY = {"FP64": np.nan, "FP32": np.nan, CATEGORY: "", DATE: ""}


class NamedColumns:
    """Each column is an input of its name, so the order in which they are sent means nothing."""

    def __init__(self, features: Mapping[str, Feature | None]) -> None:
        """They are in the order of the training. A column that the model drops has None, and is no input."""
        self._names, self.features = list(features), {name: each for name, each in features.items() if each}
        self.declared: Declarations | None = {name: (each.datatype, [-1]) for name, each in self.features.items()}

    def frame(self, arrays: Arrays) -> Any:
        import pandas as pd

        return pd.DataFrame(self.columns(arrays))

    def columns(self, arrays: Arrays) -> dict[str, Any]:
        import pandas as pd

        columns: dict[str, Any] = dict.fromkeys(self._names, np.nan)
        for name, feature in self.features.items():
            columns[name] = feature.as_trained(name, arrays[name])
            if codes := feature.codes:
                places = np.nan_to_num(codes.of(name, columns[name].tolist()), nan=-1).astype(np.int64)
                columns[name] = pd.Categorical.from_codes(places, codes.categories)
        return columns

    def matrix(self, arrays: Arrays) -> Array:
        """A category is its code."""
        columns = []
        for name, feature in self.features.items():
            values = feature.as_trained(name, arrays[name])
            columns.append(feature.codes.of(name, values.tolist()) if feature.codes else values)
        return np.stack(columns, 1, dtype=np.float64)

    def made_up(self) -> Iterator[Arrays]:
        for row in _made_up_rows(list(self.features.values())):
            pairs = zip(self.features.items(), row, strict=True)
            yield {name: np.array([value], _numpy_type(feature)) for (name, feature), value in pairs}


class OneMatrix:
    """For a model that was trained on an array, and so knows no names."""

    def __init__(self, features: Sequence[Feature]) -> None:
        """There are none if not even the width is known."""
        self._features = features
        self.declared: Declarations | None = {"input": ("FP64", [-1, len(features) or -1])}

    def matrix(self, arrays: Arrays) -> Array:
        # It is copied, since some steps work in place.
        return np.array(arrays["input"])

    frame = matrix

    def made_up(self) -> Iterator[Arrays]:
        for row in _made_up_rows(self._features) if self._features else ():
            yield {"input": np.array([row], np.float64)}

    @classmethod
    def of_numbers(cls, width: int) -> "OneMatrix":
        return cls([NUMBERS] * width)


class PlainTexts(NamedColumns):
    """For a pipeline that begins with a vectoriser, which takes a list and no table."""

    def frame(self, arrays: Arrays) -> Any:
        (texts,) = arrays.values()
        return texts.tolist()


class TextSeries(NamedColumns):
    """The same behind its owner's code, which may well use the methods of pandas."""

    def frame(self, arrays: Arrays) -> Any:
        import pandas as pd

        (texts,) = arrays.values()
        return pd.Series(texts.tolist())


class AnyColumns:
    """For a model that begins with its owner's code, and does not say which columns that takes.

    They keep the caller's order, as in the library. A lone matrix stays one.
    """

    declared: Declarations | None = None

    def __init__(self, known_order: Sequence[str]) -> None:
        self._known_order = known_order

    def frame(self, arrays: Arrays) -> Any:
        import pandas as pd

        if len(arrays) == 1 and (only := next(iter(arrays.values()))).ndim > 1:
            return np.array(only)
        names = dict.fromkeys([*filter(arrays.__contains__, self._known_order), *arrays])
        return pd.DataFrame({name: arrays[name] for name in names})

    def made_up(self) -> Iterator[Arrays]:
        return iter(())


def _made_up_rows(features: Sequence[Feature]) -> Iterator[list[Any]]:
    """Usual rows, and then for each column one where it is empty. One more has negative numbers."""
    random = np.random.default_rng(0)

    def usual() -> list[Any]:
        return [each.samples[int(random.integers(len(each.samples)))] for each in features]

    yield from (usual() for _ in range(_USUAL_ROWS))
    may_be_empty = [place for place, each in enumerate(features) if each.datatype in _EMPTY]
    for start in range(min(len(may_be_empty), _MOST_ODD_COLUMNS)):
        row = usual()
        for place in may_be_empty[start::_MOST_ODD_COLUMNS]:
            row[place] = _EMPTY[features[place].datatype]
        yield row
    yield [-value if each is NUMBERS else value for value, each in zip(usual(), features, strict=True)]


def _numpy_type(feature: Feature) -> Any:
    is_open_number = feature.datatype == ANY_DATATYPE and not isinstance(feature.samples[0], str)
    return np.float64 if is_open_number else NUMPY_TYPES.get(feature.datatype, object)
