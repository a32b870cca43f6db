"""What the handlers of all libraries share."""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from corkage.errors import InvalidRequest
from corkage.servables.libraries.independence import try_rows
from corkage.servables.libraries.mending import naming_what_is_amiss
from corkage.servables.libraries.predictor import PROBABILITIES, Declarations, Predictor
from corkage.servables.python.declarations import ContractError, LibraryTraits
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

_LONGEST_REASON = 500


class LibraryHandler(ABC):
    @abstractmethod
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        """The library is imported here, so that a missing one can be named."""

    def initialize(self, kwargs: dict[str, Any]) -> None:
        # OpenMP's idle threads would spin between calls, on the cores that the server needs.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        file = Path(kwargs["model_file"])
        # A pickle may need its owner's modules, and must not get ours in their place.
        sys.path[:] = [each for each in sys.path if each != str(Path(__file__).parent)]
        sys.path += [str(file.parent)] * kwargs["is_trusted"]
        with naming_what_is_amiss():
            self._model = model = self.load(file, kwargs)
        with warnings.catch_warnings(action="ignore"):
            trial = try_rows(model)
        self.declared_inputs, self.declared_outputs = model.inputs.declared, model.outputs or trial.outputs
        self.declared_classes = _classes(self.declared_outputs, kwargs["labels"] or [*model.classes])
        self.corkage_library = LibraryTraits(
            model.library, model.version, model.device, model.batch_rows, trial.objection
        )

    def execute(self, inputs: list[Tensor]) -> dict[str, Any]:
        with refusing_bad_values():
            return self._model.predict(self.arrays_of(inputs))

    def arrays_of(self, inputs: list[Tensor]) -> dict[str, Array]:
        return {
            each.name: np.array(each.texts(), object).reshape(each.shape) if each.datatype == "BYTES" else each.array
            for each in inputs
        }


@contextmanager
def refusing_bad_values(*others: type[Exception]) -> Iterator[None]:
    """These libraries raise ValueError for what is wrong with the rows, such as an unknown category."""
    kinds: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except kinds as error:
        reason = " ".join(str(error).split())
        raise InvalidRequest(f"Invalid input value - the model refuses it: {reason[:_LONGEST_REASON]}") from None


def _classes(outputs: Declarations | None, names: list[object]) -> dict[str, list[object]]:
    if not names or not outputs:
        return {PROBABILITIES: names} if names else {}
    widths = {name: shape[1] for name, (_, shape) in outputs.items() if shape and len(shape) == 2}
    if widths and len(names) not in widths.values():
        raise ContractError(f"labels.txt has {len(names)} lines, and the model {max(widths.values())} classes")
    return {name: names for name, width in widths.items() if width == len(names)}
