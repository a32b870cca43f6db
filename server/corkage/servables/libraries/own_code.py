"""Tells whether a fitted model has code of its owner's in it, at any depth."""

import os
import pickle
from typing import Any

import numpy as np

LIBRARIES = ("sklearn", "imblearn", "xgboost", "lightgbm")
# The libraries' models are made of these too. `_loss` is what scikit-learn calls one of its compiled modules.
_PLUMBING = (
    "numpy",
    "scipy",
    "pandas",
    "joblib",
    "builtins",
    "collections",
    "copyreg",
    "datetime",
    "functools",
    "re",
    "_loss",
)


def is_own_step(step: Any) -> bool:
    """A function may do anything with its table, unless it is one of NumPy's that work on each value."""
    if type(step).__name__ == "FunctionTransformer":
        # Histogram boosting has a step that only checks its table.
        is_check = getattr(getattr(step.func, "func", None), "__module__", "") == "sklearn.utils.validation"
        return not (step.func is None or isinstance(step.func, np.ufunc) or is_check)
    return type(step).__module__.partition(".")[0] not in LIBRARIES


def has_own_code(model: Any) -> bool:
    with open(os.devnull, "wb") as nowhere:
        try:
            _Search(nowhere).dump(model)
        except Exception:  # Whatever cannot be pickled is no part of a library either.
            return True
    return False


class _Search(pickle.Pickler):
    """Pickling is the one walk that is sure to reach every part."""

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, np.ufunc) or (isinstance(part, np.ndarray) and part.dtype != object):
            return tuple, ()
        package = (getattr(part, "__module__", None) or type(part).__module__).partition(".")[0]
        if package not in LIBRARIES + _PLUMBING or (type(part).__name__ == "FunctionTransformer" and is_own_step(part)):
            raise pickle.PicklingError
        return NotImplemented
