"""A model's classes, and how its logits become their scores."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from corkage.errors import LoadError
from corkage.tasks.model_folder import CONFIG, read_config
from corkage_client.wire.datatypes import Array

ScoreFunction = Literal["softmax", "sigmoid", "none"]


class Labels(NamedTuple):
    # There are none if the config leaves them to transformers, which numbers them.
    names: tuple[str, ...] = ()
    problem_type: str | None = None

    def for_width(self, width: int) -> list[str]:
        """Raises LoadError."""
        if self.names and len(self.names) != width:
            raise LoadError(f"id2label in {CONFIG} has {len(self.names)} classes, and the model {width}")
        return list(self.names) or [f"LABEL_{index}" for index in range(width)]

    def function_for(self, width: int) -> ScoreFunction:
        if self.problem_type == "regression":
            return "none"
        return "sigmoid" if width == 1 or self.problem_type == "multi_label_classification" else "softmax"


def read_labels(folder: Path) -> Labels:
    config = read_config(folder)
    given = config.id2label or {str(index): name for index, name in enumerate(config.label_names or ())}
    if set(given) != set(map(str, range(len(given)))):
        raise LoadError(f"id2label in {CONFIG} has to number its classes from 0, without gaps")
    return Labels(tuple(str(given[str(index)]) for index in range(len(given))), config.problem_type)


def scores_of(logits: Array, function: ScoreFunction) -> Array:
    if function == "none":
        return logits
    if function == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def best_classes(scores: Array, names: list[str], top_k: int | None) -> list[dict[str, Any]]:
    best = np.argsort(-scores, kind="stable")[:top_k]
    return [{"label": names[index], "score": score} for index, score in zip(best.tolist(), scores[best], strict=True)]
