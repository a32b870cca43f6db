"""The three forms of a plain answer: the best classes, a record for each row, and each output by its name.

Each is given as JSON for each member of a group.
"""

from collections.abc import Mapping

import orjson

from corkage.api.json_replies import GAP, filled, in_lists
from corkage.api.nested_json import entries_json, members_json
from corkage.errors import InvalidRequest
from corkage.tensors.classification import MOST_CLASSES
from corkage_client.tables.answers import answer_columns
from corkage_client.tables.classes import ClassNames, Ranking, rank, score_rows, scores_output
from corkage_client.wire.datatypes import Array

_CLASS = dict.fromkeys(["label", "score", "index"], GAP)


def as_classes(outputs: Mapping[str, Array], names: ClassNames, ranking: Ranking, members: int) -> list[bytes]:
    # The length of a vector tells whether it holds scores, so the choice is made as if for one member.
    own = outputs if members == 1 else {name: array[: len(array) // members] for name, array in outputs.items()}
    scores = outputs[name := scores_output(own, names, ranking.output)]
    scores = scores.reshape(members, -1) if scores.ndim == 1 else score_rows(scores)
    if len(scores) * min(ranking.top_k, scores.shape[1]) > MOST_CLASSES:
        raise InvalidRequest(f"Invalid top_k - Expected: at most {MOST_CLASSES} classes in all")
    labels, best, indices = (each.ravel() for each in rank({name: scores}, names, ranking._replace(output=name)))
    columns = [list(map(orjson.dumps, labels.tolist())), entries_json(best), entries_json(indices)]
    return in_lists(in_lists(filled(_CLASS, columns, len(best)), len(scores)), members)


def as_rows(outputs: Mapping[str, Array], names: ClassNames, members: int) -> list[bytes]:
    columns = answer_columns(outputs, names, None)
    return in_lists(filled(dict.fromkeys(columns, GAP), list(map(entries_json, columns.values())), 0), members)


def by_name(outputs: Mapping[str, Array], members: int) -> list[bytes]:
    return filled(dict.fromkeys(outputs, GAP), [members_json(array, members) for array in outputs.values()], members)
