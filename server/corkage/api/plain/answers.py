"""The three forms of a plain answer: the best classes, a record for each row, and each output by its name."""

from collections.abc import Mapping
from typing import Any

from corkage.api.nested_json import nested_json
from corkage.errors import InvalidRequest
from corkage.tensors.classification import MOST_CLASSES
from corkage_client.tables.answers import answer_columns
from corkage_client.tables.classes import ClassNames, Ranking, rank, score_rows, scores_output
from corkage_client.wire.datatypes import Array


def as_classes(outputs: Mapping[str, Array], names: ClassNames, ranking: Ranking) -> list[list[dict[str, Any]]]:
    rows, width = score_rows(outputs[scores_output(outputs, names, ranking.output)]).shape
    if rows * min(ranking.top_k, width) > MOST_CLASSES:
        raise InvalidRequest(f"Invalid top_k - Expected: at most {MOST_CLASSES} classes in all")
    labels, scores, indices = rank(outputs, names, ranking)
    return [
        [
            {"label": label, "score": nested_json(score), "index": index}
            for label, score, index in zip(*row, strict=True)
        ]
        for row in zip(labels.tolist(), scores, indices.tolist(), strict=True)
    ]


def as_rows(outputs: Mapping[str, Array], names: ClassNames) -> list[dict[str, Any]]:
    columns = answer_columns(outputs, names, None)
    rows = zip(*(map(nested_json, column) for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def by_name(outputs: Mapping[str, Array]) -> dict[str, Any]:
    return {name: nested_json(array) for name, array in outputs.items()}
