"""XGBoost's own files, in JSON and UBJSON, and its boosters."""

import json
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from corkage.servables.libraries.features import BOOLEANS, NUMBERS, CategoryCodes, Feature
from corkage.servables.libraries.library_handler import LibraryHandler
from corkage.servables.libraries.mending import mend, release_of
from corkage.servables.libraries.predictor import LABEL, MANY_ROWS, PREDICTION, PROBABILITIES, Arrays, Predictor
from corkage.servables.libraries.table_inputs import NamedColumns, OneMatrix
from corkage.servables.python.declarations import ContractError

_VERSION_IN_JSON = re.compile(rb'"version"\s*:\s*\[\s*(\d+)\s*,\s*(\d+)')
_VERSION_IN_UBJSON = re.compile(rb"version\[#L\0{7}\x03i(.)i(.)", re.DOTALL)
# Before this release, XGBoost counts the characters of its categories where it should count their bytes.
_KEEPS_WHOLE_NAMES = (3, 4)


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        content = file.read_bytes()
        if b"learner" not in content[:99] and b"gradient_booster" not in content:
            raise ContractError("it is not a model as XGBoost's save_model writes it, in JSON or UBJSON")
        import xgboost

        # An older release reads some newer files without a word, and gives other answers.
        if (saved := _saved_by(content)) > (installed := _installed()):
            release = ".".join(map(str, saved))
            raise mend(
                f"it was saved with xgboost {release}, and {xgboost.__version__} is installed", f"xgboost>={release}"
            )
        return XgboostPredictor(xgboost.Booster(model_file=bytearray(content)), saved or installed)


class XgboostPredictor(Predictor):
    library = "XGBoost"

    def __init__(self, booster: Any, saved_by: tuple[int, ...] = ()) -> None:
        import xgboost

        self.version, self._booster, self._matrix_class = xgboost.__version__, booster, xgboost.DMatrix
        learner = json.loads(booster.save_config())["learner"]
        self._objective, self._is_linear = (
            learner["objective"]["name"],
            learner["gradient_booster"]["name"] == "gblinear",
        )
        # The classes for scikit-learn stop at the best round of an early stop, and a booster by itself does not.
        best = booster.attr("best_iteration") if booster.attr("scikit_learn") and not self._is_linear else None
        self._rounds, self._threads = (0, int(best) + 1 if best else 0), -1
        self.inputs: NamedColumns | OneMatrix = OneMatrix.of_numbers(booster.num_features())
        if booster.feature_names:
            self.inputs = NamedColumns(_named_features(booster, saved_by))
        parameters = learner["learner_model_param"]
        if self._objective.startswith("multi:"):
            self.classes = range(int(parameters["num_class"]))
        elif self._objective == "binary:logistic" and parameters.get("num_target", "1") == "1":
            self.classes = range(2)

    def predict(self, arrays: Arrays) -> dict[str, Any]:
        scores = self._scores(self.inputs.matrix(arrays))
        if self._objective == "multi:softmax":
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        if self._objective.startswith("multi:"):
            return {LABEL: scores.argmax(1), PROBABILITIES: scores}
        if self._objective == "binary:logistic":
            probabilities = np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores
            return {LABEL: (scores > 0.5).astype(np.int64), PROBABILITIES: probabilities}
        return {PREDICTION: scores}

    def _scores(self, matrix: Any) -> Any:
        if (threads := 1 if len(matrix) < MANY_ROWS else 0) != self._threads:
            self._booster.set_param("nthread", threads)
            self._threads = threads
        if self._is_linear:
            data = self._matrix_class(matrix)
            return self._booster.predict(data, self._objective == "multi:softmax", validate_features=False)
        kind = "margin" if self._objective == "multi:softmax" else "value"
        return self._booster.inplace_predict(matrix, self._rounds, kind, validate_features=False)


class _CutNames(CategoryCodes):
    """Where names are not ASCII, the file lacks the end of the last ones. What is left has to tell them apart."""

    def __init__(self, text: str, offsets: list[int]) -> None:
        self._starts = [(text[start:end], end - start) for start, end in pairwise(offsets)]
        # The filler only makes each name distinct and of its true length, which is all that XGBoost looks at.
        names = (start.ljust(length, chr(0xE000 + code % 0x1900)) for code, (start, length) in enumerate(self._starts))
        super().__init__(list(names))

    def unseen(self, name: str, value: Any) -> float:
        for code, (start, length) in enumerate(self._starts):
            if start and len(value) == length and value.startswith(start):
                return code
        raise ValueError(
            f"{value!r:.99} is no category of {name!r}, or its name is lost, since XGBoost before 3.4 saves only part "
            "of the names if some are not ASCII"
        )


def booster_features(booster: Any, saved_by: tuple[int, ...] = ()) -> list[Feature | None]:
    """A categorical column whose categories the booster does not hold has None."""
    types = booster.feature_types or ["q"] * booster.num_features()
    if "c" not in types:
        return [BOOLEANS if kind == "i" else NUMBERS for kind in types]
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    encodings = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc") or [{}] * len(types)
    return [
        _categorical(encoding, saved_by or _installed()) if kind == "c" else BOOLEANS if kind == "i" else NUMBERS
        for kind, encoding in zip(types, encodings, strict=True)
    ]


def _named_features(booster: Any, saved_by: tuple[int, ...]) -> dict[str, Feature]:
    """Without its categories, a column takes their codes. Its name says so, lest a category be taken for its code."""
    pairs = zip(booster.feature_names, booster_features(booster, saved_by), strict=True)
    return {name if each else f"{name}_code": each or Feature("FP64", (0.0, 1.0)) for name, each in pairs}


def _categorical(encoding: dict[str, Any], saved_by: tuple[int, ...]) -> Feature | None:
    if not (values := encoding.get("values")):
        return None
    if "offsets" not in encoding:
        return Feature.with_categories(values, CategoryCodes(values))
    content, offsets = bytes(each % 256 for each in values), encoding["offsets"]
    codes: CategoryCodes
    if content.isascii() or saved_by >= _KEEPS_WHOLE_NAMES:
        codes = CategoryCodes([content[start:end].decode() for start, end in pairwise(offsets)])
    else:
        codes = _CutNames(content.decode(errors="ignore"), offsets)
    return Feature.with_categories(codes.categories, codes)


def _saved_by(content: bytes) -> tuple[int, ...]:
    if found := _VERSION_IN_JSON.search(content[-99:]):
        return tuple(map(int, found.groups()))
    return tuple(map(ord, found.groups())) if (found := _VERSION_IN_UBJSON.search(content[-99:])) else ()


def _installed() -> tuple[int, ...]:
    import xgboost

    return tuple(map(int, release_of(xgboost.__version__)))
