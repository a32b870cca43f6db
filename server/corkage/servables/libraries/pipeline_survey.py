"""Follows a table's columns through a fitted scikit-learn model, which keeps their names but not their types."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from corkage.servables.libraries import lightgbm_models, xgboost_models
from corkage.servables.libraries.array_branches import is_passthrough
from corkage.servables.libraries.features import NAMES, NUMBERS, TEXTS, Feature
from corkage.servables.libraries.own_code import is_own_step
from corkage.servables.python.declarations import CATEGORY, ContractError

# Each column that a step gets has the name of the input that it still is, or else None.
Columns = Sequence[Hashable | None]

# A model that wraps others has them under one of these, and hands each its own columns.
_WRAPPED = ("best_estimator_", "regressor_", "calibrated_classifiers_", "estimators_", "estimator_")


class PipelineSurvey:
    def __init__(self, model: Any, columns: Columns) -> None:
        self.features: dict[Hashable | None, Feature] = {}
        self.used: set[Hashable | None] = set()
        # These reach their owner's code first. What later steps say of a column of that name is only a hint.
        self.in_doubt: set[Hashable | None] = set()
        # These are the names that the steps after such code know.
        self.later_names: list[str] = []
        self._imputed: dict[Hashable | None, Feature] = {}
        self._follow(model, columns)
        self.features = self._imputed | self.features

    def _follow(self, step: Any, columns: Columns | None) -> Columns | None:
        """Gives the columns that leave the step, or None if its owner's code has made them."""
        if is_passthrough(step):
            self.used.update(columns or ())
            return columns
        if step == "drop":
            return []
        if columns is None and (names := list(getattr(step, "feature_names_in_", ()))):
            columns, self.later_names = names, self.later_names or names
        if is_own_step(step):
            self.used.update(columns or ())
            self.in_doubt.update(set(columns or ()) - self.features.keys() - self._imputed.keys())
            return None
        if hasattr(step, "steps"):
            # A sampler of imbalanced-learn acts only in training.
            for inner in (each for _, each in step.steps if not hasattr(each, "fit_resample")):
                columns = self._follow(inner, columns)
            return columns
        if not columns:
            return columns
        if hasattr(step, "_transformer_to_input_indices"):
            return self._through_branches(step, columns)
        if wrapped := _wrapped_by(step):
            for inner in wrapped:
                self._follow(inner, columns)
            # A stack may give its last model the columns themselves too.
            self.used.update(columns if getattr(step, "passthrough", False) else ())
            return []
        self.used.update(columns)
        if hasattr(step, "statistics_"):
            return self._through_imputer(step, columns)
        for column, feature in zip(columns, _taken_by(step, len(columns)), strict=False):
            # An imputer has filled the gaps by now, and decides what stands for one.
            imputed = self._imputed.get(column)
            if imputed and imputed.datatype == CATEGORY and isinstance(feature.samples[0], str):
                feature = replace(feature, missing=imputed.missing)
            self.features.setdefault(column, feature)
        return []

    def _through_branches(self, step: Any, columns: Columns) -> Columns:
        leaving: list[Hashable | None] = [None] * max(each.stop for each in step.output_indices_.values())
        for name, branch, _ in step.transformers_:
            own, place = (
                [columns[each] for each in step._transformer_to_input_indices[name]],
                step.output_indices_[name],
            )
            left = self._follow(branch, own)
            if left and len(left) == place.stop - place.start:
                leaving[place] = left
        return leaving

    def _through_imputer(self, step: Any, columns: Columns) -> Columns:
        kept = []
        for column, filler in zip(columns, step.statistics_, strict=False):
            feature = NAMES if isinstance(filler, str) else NUMBERS
            if step.missing_values is None:
                feature = replace(feature, missing=None)
            self._imputed.setdefault(column, feature)
            # It drops a column that was empty throughout the training.
            kept += [column] * bool(filler == filler or getattr(step, "keep_empty_features", False))
        return kept


def _wrapped_by(step: Any) -> list[Any]:
    if hasattr(step, "transformer_list"):
        return [each for _, each in step.transformer_list]
    if type(step).__name__ in ("_CalibratedClassifier", "FrozenEstimator"):
        return [step.estimator]
    # This is how histogram boosting encodes its categories.
    if getattr(step, "_preprocessor", None) is not None:
        return [step._preprocessor]
    for found in (vars(step)[name] for name in _WRAPPED if name in getattr(step, "__dict__", ())):
        # Bagging gives each of its models only some of the columns.
        if not isinstance(found, np.ndarray) and not hasattr(step, "estimators_features_"):
            return list(found) if isinstance(found, list) else [found]
    return []


def _taken_by(step: Any, width: int) -> Sequence[Feature]:
    if hasattr(step, "categories_"):
        return list(map(Feature.with_categories, step.categories_))
    if hasattr(step, "build_analyzer"):
        words = [*getattr(step, "vocabulary_", ())]
        return [Feature("BYTES", [" ".join(words[start::97][:9]) for start in range(9)]) if words else TEXTS]
    if hasattr(step, "get_booster"):
        features = xgboost_models.booster_features(step.get_booster())
        if None in features and hasattr(step, "feature_names_in_"):
            raise ContractError("it lacks the names of its categories, which XGBoost saves from its release 3.1 on")
        return [each or NUMBERS for each in features]
    return lightgbm_models.booster_features(step.booster_) if hasattr(step, "booster_") else [NUMBERS] * width
