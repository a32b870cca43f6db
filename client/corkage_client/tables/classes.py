"""A classifier's best classes, by name."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from corkage_client._errors import InvalidRequest, ServerFailure
from corkage_client._results import Parameter
from corkage_client.tables.frames import objects
from corkage_client.wire.datatypes import DATATYPES, FLOATS, Array
from corkage_client.wire.parameters import CLASS_NAMES

# This gives the names of the classes, for each output that has them. No names mean that an output must not be ranked.
ClassNames = Mapping[str, Sequence[str]]

_BLOCK_SCORES = 2**18


class Ranking(NamedTuple):
    """What a caller asks of a classifier."""

    top_k: int
    softmax: bool = False
    # Without a name, the output is the one that holds scores.
    output: str | None = None


class Ranked(NamedTuple):
    """Each array has a row for each of the input's, with the best class first."""

    labels: Array
    scores: Array
    indices: Array


def class_names_in(parameters: Mapping[str, Parameter] | None) -> ClassNames:
    """The names come with each answer, so they cannot be those of another version of the model."""
    names: ClassNames = json.loads(str((parameters or {}).get(CLASS_NAMES, "{}")))
    return names


def ranking_of(top_k: int | None, softmax: bool, output: str | None) -> Ranking | None:
    if top_k is None:
        if softmax or output:
            raise InvalidRequest(f"Invalid option - {'softmax' if softmax else 'output'} needs top_k")
        return None
    if isinstance(top_k, bool) or not isinstance(top_k, int | np.integer) or top_k < 1:
        raise InvalidRequest(f"Invalid top_k - Expected: a whole number, 1 or more; Actual: {top_k!r:.60}")
    return Ranking(int(top_k), softmax, output)


def rank(outputs: Mapping[str, Array], class_names: ClassNames, ranking: Ranking) -> Ranked:
    name = scores_output(outputs, class_names, ranking.output)
    scores, labels = score_rows(outputs[name]), class_names.get(name)
    if labels is not None and not labels:
        raise InvalidRequest(
            f"The classes cannot be ranked - {name!r} holds a support vector machine's margins; use the model's own "
            "label, or train it to give probabilities"
        )
    if labels and len(labels) != scores.shape[1]:
        raise InvalidRequest(
            f"The classes cannot be named - the model has {len(labels)} labels, but {name!r} has {scores.shape[1]} "
            "scores; give labels.txt a line for each"
        )
    best = best_columns(scores, ranking.top_k)
    scores = scores.astype(np.float64 if scores.itemsize > 4 else np.float32, copy=False)
    if ranking.softmax:
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max(1, keepdims=True))
        scores = powers / powers.sum(1, keepdims=True)
    if np.isnan(scores).any():
        raise ServerFailure(f"The classes cannot be ranked - the model gave NaN, or an infinity, in {name!r}")
    named = objects(labels)[best] if labels else best.astype(str).astype(object)
    return Ranked(named, np.take_along_axis(scores, best, 1), best)


def scores_output(outputs: Mapping[str, Array], class_names: ClassNames, wanted: str | None) -> str:
    """The one output with a score for each class. Those that fit the labels come first, and then floats."""

    def is_labelled(name: str) -> bool:
        return bool(len(class_names.get(name, ())) == score_rows(outputs[name]).shape[1] > 1)

    def holds_scores(name: str) -> bool:
        array = outputs[name]
        if array.dtype not in DATATYPES or array.dtype == bool or not array.ndim or 0 in array.shape[1:]:
            return False
        # A vector may as well be one score for each row, so it counts only if the server names its classes.
        return is_labelled(name) if array.ndim == 1 else sum(size != 1 for size in array.shape[1:]) == 1

    found = [name for name in outputs if wanted in (None, name) and holds_scores(name)]
    found = list(filter(is_labelled, found)) or found
    found = [name for name in found if DATATYPES[outputs[name].dtype] in FLOATS] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise InvalidRequest(f"Several outputs could hold the classes' scores - choose an output: {', '.join(found)}")
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
    which = f"{wanted!r:.200} is no output" if wanted else "No output is one"
    raise InvalidRequest(f"{which} with a row of scores for two or more classes - the outputs are {shapes}")


def score_rows(scores: Array) -> Array:
    return scores[None] if scores.ndim == 1 else scores.reshape(len(scores), max(scores.shape[1:]))


def best_columns(rows: Array, count: int) -> Array:
    """For each row, where its `count` highest values are. The first of equal values comes first, and NaN last."""
    is_float, best = DATATYPES[rows.dtype] in FLOATS, np.empty((len(rows), 0), np.intp)
    # The columns are ranked a block at a time against the best so far, so memory does not grow with the scores.
    step = max(_BLOCK_SCORES // max(len(rows), 1), count, 1)
    for start in range(0, rows.shape[1], step):
        columns = np.arange(start, min(start + step, rows.shape[1]))
        candidates = np.hstack([best, np.broadcast_to(columns, (len(rows), len(columns)))])
        values = np.take_along_axis(rows, candidates, 1)
        # Both keys reverse the order, which a stable sort then keeps among equals.
        order = np.argsort(-values.astype(np.float64) if is_float else ~values, axis=1, kind="stable")
        best = np.take_along_axis(candidates, order[:, :count], 1)
    return best
