"""LightGBM's own text files, and its boosters."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corkage.servables.libraries.features import NUMBERS, CategoryCodes, Feature
from corkage.servables.libraries.library_handler import LibraryHandler
from corkage.servables.libraries.predictor import LABEL, MANY_ROWS, PREDICTION, PROBABILITIES, Arrays, Predictor
from corkage.servables.libraries.table_inputs import NamedColumns, OneMatrix
from corkage.servables.python.declarations import ContractError


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        # Git and editors may have changed the line ends, and the library finds each tree by its size in bytes.
        text = file.read_text("utf-8-sig", "replace")
        if not text.startswith("tree\n"):
            raise ContractError("it is not a model as LightGBM's save_model writes it")
        # The categories come last, so a file without them could be read, and would take codes for values.
        if not re.search(r"\npandas_categorical:(null|\[.*\])\s*$", text) and not text.rstrip().endswith(
            "of parameters"
        ):
            raise ContractError("its end is cut off")
        import lightgbm

        return LightgbmPredictor(lightgbm.Booster(model_str=text.rstrip() + "\n"))


class LightgbmPredictor(Predictor):
    library = "LightGBM"

    def __init__(self, booster: Any) -> None:
        import lightgbm

        self.version, self._booster = lightgbm.__version__, booster
        names, features = booster.feature_name(), booster_features(booster)
        self.inputs: NamedColumns | OneMatrix = NamedColumns(dict(zip(names, features, strict=True)))
        if names == [f"Column_{place}" for place in range(len(names))]:
            self.inputs = OneMatrix(features)
        objective = _header(booster, "objective")[:1]
        if objective in (["binary"], ["multiclass"], ["multiclassova"]):
            self.classes = range(max(2, booster.num_model_per_iteration()))

    def predict(self, arrays: Arrays) -> dict[str, Any]:
        matrix = self.inputs.matrix(arrays)
        scores = self._booster.predict(matrix, num_threads=1 if len(matrix) < MANY_ROWS else 0)
        if not self.classes:
            return {PREDICTION: scores}
        probabilities = np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores
        return {LABEL: probabilities.argmax(1), PROBABILITIES: probabilities}


class _UnseenIsMissing(CategoryCodes):
    def unseen(self, name: str, value: Any) -> float:
        return np.nan


def booster_features(booster: Any) -> list[Feature]:
    features, lists = [NUMBERS] * booster.num_feature(), booster.pandas_categorical or []
    for place, categories in zip(_owners(booster, lists), lists, strict=True):
        features[place] = Feature.with_categories(categories, _UnseenIsMissing(categories))
    return features


def _owners(booster: Any, lists: Sequence[Sequence[Any]]) -> list[int]:
    """LightGBM keeps the categories in the order of their columns, and not which columns those are."""
    if not lists:
        return []
    seen = _header(booster, "feature_infos")
    highest = [None if each == "none" else max(map(float, each.strip("[]").split(":"))) for each in seen]
    stated = re.search(r"\[categorical_feature: ([\d,]+)\]", booster.model_to_string(num_iteration=1))
    marked = (
        sorted(map(int, stated[1].split(","))) if stated else [at for at, each in enumerate(seen) if each[0] != "["]
    )

    def first_fitting(places: Iterable[int], in_order: Iterable[Sequence[Any]]) -> list[int | None]:
        left = iter(places)
        return [next((at for at in left if highest[at] == len(each) - 1), None) for each in in_order]

    # Ordered categories count as numbers, and plain numbers may count as categories. Their highest code then tells.
    earliest = first_fitting(range(len(seen)), lists)
    if len(marked) == len(lists):
        spare = [len(each) - 1 - (highest[at] or 0) for at, each in zip(marked, lists, strict=True)]
        # A rare category has no code of its own. But then no other column may fit the list better.
        has_rival = None not in earliest and any(seen[at].startswith("[0:") for at in earliest if at is not None)
        if min(spare) >= 0 and not (has_rival and any(spare)):
            return marked
        if min(spare) >= 0:
            earliest = [None]
    if None in earliest or earliest != first_fitting(reversed(range(len(seen))), reversed(lists))[::-1]:
        raise ContractError(
            "it does not show which of its columns its categories belong to. Train it with the dtype category, "
            "unordered, on exactly the categorical columns"
        )
    return [place for place in earliest if place is not None]


def _header(booster: Any, key: str) -> list[str]:
    found = re.search(rf"^{key}=(.*)", booster.model_to_string(num_iteration=1), re.MULTILINE)
    return found[1].split() if found else []
