"""Alike requests that travel as one. Each tensor holds the members' rows in turn, and each member has as many."""

import math
from collections.abc import Callable, Sequence

from corkage.scheduling.rows import merge_rows, split_rows
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES
from corkage_client.wire.elements import count_elements

Outcome = list[Tensor] | Exception

# Strings are walked through on the event loop, which must not take long.
_MOST_STRING_BYTES = 2**16


class Apart(Exception):
    """The members have to go on one by one. If they have run already, this has the outcome of each."""

    def __init__(self, outcomes: Sequence[Outcome] = ()) -> None:
        self.outcomes = outcomes


class Absences:
    """The members whose clients have left, by their places in the group."""

    def __init__(self) -> None:
        self.places: set[int] = set()
        self.on_change: Callable[[], object] | None = None

    def add(self, place: int) -> None:
        self.places.add(place)
        if self.on_change:
            self.on_change()


def can_be_shared(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and all(each.shape and each.nbytes and _has_rows(each) for each in tensors)


def _has_rows(tensor: Tensor) -> bool:
    """A wrong length among one member's strings would make them reach into the next member's bytes."""
    if tensor.datatype != "BYTES":
        return tensor.datatype in NUMPY_TYPES
    is_short = tensor.nbytes <= _MOST_STRING_BYTES
    return is_short and count_elements(tensor.row_major_bytes()) == math.prod(tensor.shape)


def share_of(tensors: Sequence[Tensor], members: int, start: int = 0, count: int = 1) -> list[Tensor]:
    """Views of the rows of `count` members, from the one at `start` on."""
    if count == members:
        return list(tensors)
    shares = []
    for tensor in tensors:
        rows = tensor.shape[0] // members
        if tensor.datatype == "BYTES":
            shares.append(split_rows([tensor], [start * rows, count * rows, (members - start - count) * rows])[1][0])
        else:
            shares.append(
                Tensor.wrap(tensor.name, tensor.datatype, tensor.array[start * rows : (start + count) * rows])
            )
    return shares


def shape_of_each(tensor: Tensor, members: int) -> tuple[int, ...]:
    return tensor.shape if members == 1 else (tensor.shape[0] // members, *tensor.shape[1:])


def bytes_of_each(tensor: Tensor, members: int) -> list[memoryview]:
    if members > 1 and tensor.datatype == "BYTES":
        return [each.row_major_bytes() for (each,) in split_rows([tensor], [tensor.shape[0] // members] * members)]
    content = tensor.row_major_bytes()
    size = len(content) // members
    return [content] if members == 1 else [content[size * index : size * (index + 1)] for index in range(members)]


def as_answer(outputs: list[Tensor], members: int) -> list[Tensor] | Apart:
    """For outputs that have a row for each of the members' rows."""
    if members == 1 or all(map(_has_rows, outputs)):
        return outputs
    return Apart(split_rows(outputs, [outputs[0].shape[0] // members] * members))


def together(outcomes: Sequence[Outcome]) -> list[Tensor] | Apart:
    """One answer for members that have each run by themselves, if their answers are alike."""
    answers = [outcome for outcome in outcomes if isinstance(outcome, list)]
    if len(answers) < len(outcomes) or not all(map(can_be_shared, answers)):
        return Apart(outcomes)
    if len({tuple([(each.name, each.datatype, each.shape) for each in answer]) for answer in answers}) > 1:
        return Apart(outcomes)
    return merge_rows(answers)
