"""Picks the live answers that spot checks run through the reference again. They are only ever held in memory."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from corkage.scheduling.rows import split_rows
from corkage.serving.observers import Answered, Question
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

# These figures are for the whole server, and its workers share them.
FIRST_ANSWERS = 32
_SECONDS_PER_USUAL, _SECONDS_PER_NOVEL, _NOVEL_AT_ONCE = 30, 15, 8
# After this many requests it takes itself out until its samples are next collected, so a flood costs no more.
_LOOKS = 8
_MOST_BYTES, _MOST_KINDS, _MOST_VALUES_READ = 2**25, 1024, 2**18
# Of a larger request whose rows are independent, only this many rows are kept.
_LARGE_BYTES, _MOST_ROWS = 2**16, 8
# This stands for an answer that is too large to be kept, and so is counted as skipped.
_TOO_LARGE = Answered(Question({}), (), (), 0)


class PickedAnswer(NamedTuple):
    load_id: int
    answered: Answered
    # It is one of the first after a load, or unlike any before.
    is_urgent: bool


class Sampler:
    """An observer. `note` hears that it has looked at an answer, and whether that was its last for now."""

    def __init__(
        self, load_id: int, note: Callable[["Sampler", bool], None], workers: int, *, is_new: bool, has_rows: bool
    ) -> None:
        """A model that only wakes from sleep is not new."""
        self.load_id, self._note, self._workers, self._has_rows = load_id, note, workers, has_rows
        self._first_left = math.ceil(FIRST_ANSWERS / workers) * is_new
        self._picked: list[PickedAnswer] = []
        self._looks = self._bytes = 0
        self._kinds: set[Hashable] = set()
        # A usual and a novel answer may each be picked again from these times on.
        self._usual_at = time.monotonic() + _SECONDS_PER_USUAL * workers
        self._novel_at = -math.inf if is_new else self._usual_at

    def observe(self, answered: Answered) -> None:
        self._looks += not self._first_left
        self._note(self, self._looks >= _LOOKS)
        kind, now = _kind_of(answered), time.monotonic()
        is_novel = kind not in self._kinds and now >= self._novel_at
        if not (self._first_left or is_novel or now >= self._usual_at):
            return
        answered = _first_rows(answered) if self._has_rows else answered
        size = answered.question.size + len(repr(answered.question.parameters))
        answered = answered._replace(question=answered.question._replace(size=size))
        answered = _TOO_LARGE if answered.size > _MOST_BYTES else answered
        if self._bytes + answered.size > _MOST_BYTES:
            self._looks += 1
            return
        self._bytes += answered.size
        self._picked.append(PickedAnswer(self.load_id, _copied(answered), bool(self._first_left) or is_novel))
        if self._first_left:
            self._first_left -= 1
        elif is_novel:
            pause = _SECONDS_PER_NOVEL * self._workers
            self._novel_at = max(self._novel_at, now - pause * (_NOVEL_AT_ONCE - 1)) + pause
        else:
            self._usual_at = now + _SECONDS_PER_USUAL * self._workers
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        self._kinds.add(kind)

    def collect(self) -> list[PickedAnswer]:
        picked, self._picked, self._looks, self._bytes = self._picked, [], 0, 0
        return picked


def _kind_of(answered: Answered) -> Hashable:
    """Requests are of one kind if their sizes and their values are of about the same magnitude."""
    return answered.question.size.bit_length(), *map(_kind_of_tensor, answered.inputs)


def _kind_of_tensor(tensor: Tensor) -> Hashable:
    sizes = tuple(size.bit_length() for size in tensor.shape)
    if tensor.datatype not in NUMPY_TYPES or not tensor.nbytes:
        return sizes, tensor.nbytes.bit_length()
    values = tensor.array.reshape(-1)[:_MOST_VALUES_READ]
    lowest, highest = float(values.min()), float(values.max())
    magnitude = math.frexp(largest)[1] // 2 if math.isfinite(largest := max(-lowest, highest)) else None
    return sizes, lowest < 0, magnitude, lowest.is_integer() and highest.is_integer()


def _first_rows(answered: Answered) -> Answered:
    question, inputs, outputs, seconds = answered
    rows = outputs[0].shape[0]
    if rows <= _MOST_ROWS or (inputs and inputs[-1].datatype != "BYTES" and answered.size < _LARGE_BYTES):
        return answered

    def cut(tensors: Sequence[Tensor]) -> list[Tensor]:
        """A rerank's query is not one of its rows."""
        parts = [_MOST_ROWS, rows - _MOST_ROWS]
        return [split_rows([each], parts)[0][0] if each.shape[:1] == (rows,) else each for each in tensors]

    arguments = [each[:_MOST_ROWS] if isinstance(each, list) else each for each in question.arguments]
    question = question._replace(arguments=arguments, size=question.size * _MOST_ROWS // rows)
    return Answered(question, cut(inputs), cut(outputs), seconds)


def _copied(answered: Answered) -> Answered:
    """A view would keep its whole batch or body in memory."""
    inputs, outputs = (
        [Tensor.wrap(each.name, each.datatype, np.array(each.array), each.shape) for each in side]
        for side in (answered.inputs, answered.outputs)
    )
    return answered._replace(inputs=inputs, outputs=outputs)
