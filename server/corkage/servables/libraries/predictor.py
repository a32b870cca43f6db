"""What every library's model offers to its handler."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from corkage_client.wire.datatypes import Array

# These are by name. Text is an array of `str` objects.
Arrays = Mapping[str, Array]
Declarations = dict[str, tuple[str, Sequence[int] | None]]

LABEL, PROBABILITIES, PREDICTION = "label", "probabilities", "prediction"
# Below this many rows, waking further threads takes longer than they save.
MANY_ROWS = 512


class ModelInputs(Protocol):
    # This is None if the file does not say what the model takes.
    declared: Declarations | None

    def made_up(self) -> Iterator[Arrays]:
        """Varied requests of one row each, the most usual first. The model may refuse any of them."""


class Predictor(ABC):
    library: str
    version: str
    inputs: ModelInputs
    # Without this, the outputs are learnt from the answer to made-up rows.
    outputs: Declarations | None = None
    classes: Sequence[object] = ()
    device = "CPU"
    # With 0, callers share batches only if the model's settings ask for that.
    batch_rows = 4096

    @abstractmethod
    def predict(self, arrays: Arrays) -> dict[str, Any]:
        """Raises ValueError or InvalidRequest for values that the model does not take."""

    def evidence(self, arrays: Arrays) -> list[Any]:
        """The arrays in which it would show if one row had an effect on another."""
        return list(self.predict(arrays).values())


def rows_in(arrays: Arrays) -> int:
    return len(next(iter(arrays.values()), ()))
