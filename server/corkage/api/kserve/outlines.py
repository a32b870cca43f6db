"""Remembers what requests have declared. A client sends the same names, types and shapes over and over, and checking
them anew takes longer than all else in a small request.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from corkage.servables.interface import WantedOutput
from corkage.tensors.parameters import Parameters
from corkage.tensors.shared_memory import SharedTensors

Input = TypeVar("Input")
Value = TypeVar("Value")

_MOST_KEPT = 512
LARGEST_KEPT_BYTES = 4096


class RequestSignature(NamedTuple, Generic[Input]):
    """A checked request without its id and its values. Requests share it, so nothing in it may be changed."""

    inputs: Sequence[Input]
    outputs: Sequence[WantedOutput]
    parameters: Parameters
    shared: SharedTensors | None


class BoundedCache(dict[Hashable, Value]):
    def keep(self, key: Hashable, size: int, make: Callable[[], Value]) -> Value:
        value = make()
        if size <= LARGEST_KEPT_BYTES:
            if len(self) >= _MOST_KEPT:
                self.clear()
            self[key] = value
        return value
