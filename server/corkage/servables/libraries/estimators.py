"""Whatever has scikit-learn's methods: its own models and pipelines, and those of other libraries."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import numpy as np

from corkage.servables.libraries.array_branches import ArrayBranches
from corkage.servables.libraries.features import NUMBERS, TEXTS, Feature
from corkage.servables.libraries.independence import is_close
from corkage.servables.libraries.lightgbm_models import LightgbmPredictor
from corkage.servables.libraries.own_code import has_own_code
from corkage.servables.libraries.pipeline_survey import PipelineSurvey
from corkage.servables.libraries.predictor import (
    LABEL,
    MANY_ROWS,
    PREDICTION,
    PROBABILITIES,
    Arrays,
    Predictor,
    rows_in,
)
from corkage.servables.libraries.table_inputs import AnyColumns, NamedColumns, OneMatrix, PlainTexts, TextSeries
from corkage.servables.libraries.type_trials import Features, settle_types
from corkage.servables.libraries.xgboost_models import XgboostPredictor
from corkage.servables.python.declarations import ContractError

_LIBRARY_NAMES = {"sklearn": "scikit-learn", "xgboost": "XGBoost", "lightgbm": "LightGBM"}
# The label of these is always their most probable class, so they need to be run only once.
_PICK_THE_MOST_PROBABLE = (
    *("RandomForestClassifier", "ExtraTreesClassifier", "HistGradientBoostingClassifier", "LogisticRegression"),
    *("LGBMClassifier", "XGBClassifier"),
)


def predictor_for(model: Any, stated: Mapping[str, Feature] = {}) -> Predictor:
    """`stated` has the columns that something beside the model declares."""
    if type(model).__name__ == "Booster":
        return XgboostPredictor(model) if hasattr(model, "inplace_predict") else LightgbmPredictor(model)
    if not hasattr(model, "predict") and not hasattr(model, "transform"):
        within = f" with the keys {[*model][:9]}" if isinstance(model, dict) else ""
        raise ContractError(
            f"it holds a {type(model).__name__}{within}, and not a model with a method predict; save the model by "
            "itself, or load the file in a model.py"
        )
    return EstimatorPredictor(model, stated)


class EstimatorPredictor(Predictor):
    def __init__(self, model: Any, stated: Mapping[str, Feature]) -> None:
        package = type(model).__module__.partition(".")[0]
        package = package if package in _LIBRARY_NAMES or "sklearn" not in sys.modules else "sklearn"
        self.library = _LIBRARY_NAMES.get(package, package)
        self.version = str(getattr(sys.modules.get(package), "__version__", ""))
        _require_fitted(model)
        model = getattr(model, "best_estimator_", model)
        # Such code may mix rows only for certain values, such as zeros, which no trial is sure to hit.
        self.batch_rows *= not has_own_code(model)
        # The steps before the last are run once, for both the label and the probabilities.
        is_split = type(model).__module__ == "sklearn.pipeline" and hasattr(model, "predict")
        *self._steps, self._last = (
            [step for _, step in model.steps if step not in (None, "passthrough")] if is_split else [model]
        )
        classes = getattr(self._last, "classes_", None)
        self._is_classifier = classes is not None
        is_flat = isinstance(classes, np.ndarray) and classes.ndim == 1
        self._has_probabilities = is_flat and hasattr(self._last, "predict_proba")
        self.classes = list(classes) if classes is not None and self._has_probabilities else ()
        self.inputs: NamedColumns | OneMatrix | AnyColumns = self._inputs_of(model, stated)
        self._branches = self._quicker_first_step()

    def predict(self, arrays: Arrays) -> dict[str, Any]:
        with _threads_for(rows_in(arrays)):
            answer = self._answer(self._features(arrays))
            if isinstance(self.inputs, AnyColumns) and len(arrays) > 1:
                self._refuse_if_order_counts(arrays, answer)
            return answer

    def _refuse_if_order_counts(self, arrays: Arrays, answer: dict[str, Any]) -> None:
        """Nothing says in which order the columns were trained, so an answer that depends on it would be a guess."""
        first, *others = arrays
        try:
            moved = self._answer(self._features({name: arrays[name] for name in (*others, first)}))
        except Exception:  # Then the model checks the order itself, and has accepted the caller's.
            return
        if not all(is_close(np.asarray(answer[name]), np.asarray(moved[name])) for name in answer):
            raise ValueError(
                "its answer depends on the order of its columns, which its file does not record. Set feature_names_in_ "
                "in the fit of its first step"
            )

    def evidence(self, arrays: Arrays) -> list[Any]:
        """What goes into the last step counts too, since a tree may well ignore a change in made-up values."""
        with _threads_for(rows_in(arrays)):
            features = self._features(arrays)
            return [*self._answer(features).values(), *_columns_of(features) * bool(self._steps)]

    def _features(self, arrays: Arrays) -> Any:
        if self._branches and isinstance(self.inputs, NamedColumns):
            return self._transformed(self._branches.transform(self.inputs.columns(arrays)), start=1)
        return self._transformed(self.inputs.frame(arrays))

    def _transformed(self, table: Any, start: int = 0) -> Any:
        for step in self._steps[start:]:
            table = step.transform(table)
        return table

    def _quicker_first_step(self) -> ArrayBranches | None:
        """It has to take and refuse the same made-up rows as the step itself, and make the same of them."""
        inputs = self.inputs
        if not (self._steps and ArrayBranches.suit(self._steps[0]) and isinstance(inputs, NamedColumns)):
            return None
        branches, has_answered = ArrayBranches(self._steps[0]), False
        for row in inputs.made_up():
            own, quick = _outcome(self._steps[0], inputs.frame(row)), _outcome(branches, inputs.columns(row))
            if own != quick:
                return None
            has_answered |= own is not None
        return branches if has_answered else None

    def _answer(self, features: Any) -> dict[str, Any]:
        last = self._last
        if not hasattr(last, "predict"):
            made = last.transform(features)
            return {"features": _typed(made.toarray() if hasattr(made, "toarray") else made)}
        if not self._has_probabilities:
            return {LABEL if self._is_classifier else PREDICTION: _typed(last.predict(features))}
        probabilities = np.asarray(last.predict_proba(features))
        # XGBoost with several targets gives a label for each.
        is_plain = type(last).__name__ in _PICK_THE_MOST_PROBABLE and np.allclose(probabilities.sum(1), 1)
        labels = last.classes_[probabilities.argmax(1)] if is_plain else last.predict(features)
        return {LABEL: _typed(labels), PROBABILITIES: probabilities}

    def _inputs_of(self, model: Any, stated: Mapping[str, Feature]) -> NamedColumns | OneMatrix | AnyColumns:
        names = [*map(str, getattr(model, "feature_names_in_", getattr(model, "feature_names_", ())))]
        width = getattr(model, "n_features_in_", 0)
        if not (names or width) and len(stated) <= 1 and (texts := self._texts_for(model, next(iter(stated), "text"))):
            return texts
        # LightGBM and CatBoost make names up for the columns of an array.
        if names in ([f"{start}{place}" for place in range(len(names))] for start in ("Column_", "")):
            names = list(stated)
        if names:
            return NamedColumns(self._named_features(PipelineSurvey(model, names), names, stated))
        survey = PipelineSurvey(model, range(width or 1))
        if not width and survey.in_doubt:
            return AnyColumns(survey.later_names)
        features = [survey.features.get(place, NUMBERS) for place in range(width)]
        if any(isinstance(each.samples[0], str) for each in features):
            raise ContractError("it was fitted on an array with text in it; fit it on a DataFrame, which has names")
        return OneMatrix(features)

    def _texts_for(self, model: Any, name: str) -> NamedColumns | None:
        survey = PipelineSurvey(model, [0])
        if survey.in_doubt:
            series = TextSeries({name: TEXTS})
            return (
                series if any(hasattr(each, "build_analyzer") for each in self._steps) and self._takes(series) else None
            )
        text = survey.features.get(0, NUMBERS)
        return PlainTexts({name: text}) if text.datatype == "BYTES" else None

    def _named_features(self, survey: PipelineSurvey, names: list[str], stated: Mapping[str, Feature]) -> Features:
        guess = {name: survey.features.get(name, NUMBERS) if name in survey.used else None for name in names}
        guess |= {name: stated[name] for name in names if name in stated and name in survey.in_doubt}
        doubtful = [name for name in names if name in survey.in_doubt and name not in stated]
        if not doubtful:
            return guess
        # A column that no later step knows has been made into others, and so is the likeliest to be no number.
        unknown = sorted((name for name in doubtful if guess[name] is NUMBERS), key=survey.later_names.__contains__)
        hinted = [name for name in doubtful if name not in unknown]
        return settle_types(guess, unknown, hinted, lambda features: self._takes(NamedColumns(features)))

    def _takes(self, columns: NamedColumns) -> bool:
        rows = list(islice(columns.made_up(), 2))
        try:
            table = columns.frame({name: np.concatenate([row[name] for row in rows]) for name in rows[0]})
            self._answer(self._transformed(table))
        except Exception:  # The owner's code may raise anything.
            return False
        return True


def _require_fitted(model: Any) -> None:
    last = model.steps[-1][1] if hasattr(model, "steps") else model
    if type(last).__module__.startswith("sklearn."):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(last)
        except NotFittedError:
            raise ContractError("its model was saved before it had been fitted") from None


def _outcome(step: Any, table: Any) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            made = step.transform(table)
    except Exception:  # The owner's code may raise anything.
        return None
    is_sparse = hasattr(made, "tocoo")
    values = (
        sorted(zip(made.tocoo().col.tolist(), made.tocoo().data.tolist(), strict=True))
        if is_sparse
        else np.asarray(made).tolist()
    )
    # As text, NaN equals itself.
    return is_sparse, made.shape, str(np.asarray(made).dtype if not is_sparse else made.dtype), repr(values)


def _threads_for(rows: int) -> AbstractContextManager[object]:
    joblib = sys.modules.get("joblib")
    return joblib.parallel_backend("sequential") if joblib and rows < MANY_ROWS else nullcontext()


def _typed(values: Any) -> Any:
    """pandas leaves labels as objects, even if they are numbers."""
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def _columns_of(features: Any) -> list[Any]:
    if hasattr(features, "toarray"):
        # A sparse matrix may have millions of columns, so a weighted sum stands for each row.
        return [features @ np.cos(np.arange(features.shape[1]))]
    if hasattr(features, "dtypes"):
        numbers = features.select_dtypes("number")
        return [numbers.to_numpy(float, na_value=np.nan), features.drop(columns=numbers.columns).astype(str)]
    return [features]
