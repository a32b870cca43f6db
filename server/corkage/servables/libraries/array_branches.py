"""Runs the branches of a ColumnTransformer on plain arrays.

For a few rows, scikit-learn spends four fifths of its time on cutting up and checking a DataFrame.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

# No step from these modules looks at anything but the values of its table.
_BLIND_TO_NAMES = (
    *("sklearn.decomposition.", "sklearn.feature_extraction.text", "sklearn.impute._base"),
    *("sklearn.preprocessing._data", "sklearn.preprocessing._discretization", "sklearn.preprocessing._encoders"),
    *("sklearn.preprocessing._polynomial", "sklearn.preprocessing._target_encoder"),
)


class ArrayBranches:
    def __init__(self, transformer: Any) -> None:
        self._is_sparse, self._branches = transformer.sparse_output_, []
        for name, step, chosen in transformer.transformers_:
            names = transformer.feature_names_in_[transformer._transformer_to_input_indices[name]].tolist()
            if names and step != "drop":
                steps = [each for _, each in getattr(step, "steps", [("", step)]) if not is_passthrough(each)]
                is_blind = all(type(each).__module__.startswith(_BLIND_TO_NAMES) for each in steps)
                nameless = list(map(_without_names, steps)) if is_blind else None
                self._branches.append((names, np.isscalar(chosen), steps, nameless))

    @staticmethod
    def suit(step: Any) -> bool:
        is_plain = type(step).__name__ == "ColumnTransformer" and type(step).__module__.startswith("sklearn.")
        gives_arrays = getattr(step, "_sklearn_output_config", {}).get("transform", "default") == "default"
        return is_plain and gives_arrays and hasattr(step, "feature_names_in_") and not step.transformer_weights

    def transform(self, columns: Mapping[str, Any]) -> Any:
        import pandas as pd
        from scipy import sparse

        parts: list[Any] = []
        for names, is_one_column, steps, nameless in self._branches:
            own = [columns[name] for name in names]
            types = {each.dtype if type(each) is np.ndarray else None for each in own}
            if nameless is not None and len(types) == 1 and type(own[0]) is np.ndarray:
                table, steps = own[0] if is_one_column else np.stack(own).T, nameless
            else:
                table = pd.DataFrame(dict(zip(names, own, strict=True)))
                table = table[names[0]] if is_one_column else table
            for step in steps:
                table = step.transform(table)
            parts.append(table)
        if self._is_sparse:
            return sparse.hstack(
                [each if sparse.issparse(each) else sparse.csr_matrix(np.asarray(each, float)) for each in parts], "csr"
            )
        return np.hstack([each.toarray() if sparse.issparse(each) else each for each in parts])


def is_passthrough(step: Any) -> bool:
    return step is None or step == "passthrough" or (type(step).__name__ == "FunctionTransformer" and step.func is None)


def _without_names(step: Any) -> Any:
    """The same fitted step, which does not warn of a table that has no names."""
    nameless = copy.copy(step)
    vars(nameless).pop("feature_names_in_", None)
    return nameless
