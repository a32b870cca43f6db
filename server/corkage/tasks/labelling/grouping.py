"""Joins a text's labelled tokens into entities, in each of the ways that transformers offers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from corkage_client.wire.datatypes import Array

Strategy = Literal["none", "simple", "first", "average", "max"]


class Labelled(NamedTuple):
    """The tokens from `start` to just before `end`."""

    label: str
    score: np.float32
    start: int
    end: int


def labelled(scores: Array, begins_word: Sequence[bool], names: Sequence[str], strategy: Strategy) -> list[Labelled]:
    """`scores` has a row for each token."""
    if strategy in ("none", "simple"):
        best = zip(scores.argmax(1).tolist(), scores.max(1), strict=True)
        units = [Labelled(names[index], score, place, place + 1) for place, (index, score) in enumerate(best)]
    else:
        starts = [place for place, begins in enumerate(begins_word) if begins or not place]
        units = [_word(scores, *bounds, names, strategy) for bounds in pairwise([*starts, len(scores)])]
    return units if strategy == "none" else list(map(_entity, _runs(units)))


def _word(scores: Array, start: int, end: int, names: Sequence[str], strategy: Strategy) -> Labelled:
    own = scores[start:end]
    chosen = own.mean(0) if strategy == "average" else own[own.max(1).argmax() if strategy == "max" else 0]
    return Labelled(names[chosen.argmax()], chosen.max(), start, end)


def _runs(units: Sequence[Labelled]) -> Iterator[Sequence[Labelled]]:
    """`B-` begins an entity. Any other label goes on with one of its own kind."""
    kinds = [each.label[2:] if each.label.startswith(("B-", "I-")) else each.label for each in units]
    starts = [
        at for at, each in enumerate(units) if not at or each.label.startswith("B-") or kinds[at] != kinds[at - 1]
    ]
    return (units[start:end] for start, end in pairwise([*starts, len(units)]))


def _entity(run: Sequence[Labelled]) -> Labelled:
    score = np.mean([each.score for each in run], dtype=np.float32)
    return Labelled(run[0].label.split("-", 1)[-1], score, run[0].start, run[-1].end)
