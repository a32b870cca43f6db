"""What the engines share that hand NumPy arrays to a format's own library. They are references and last resorts."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corkage.engines.failures import inference_error
from corkage.engines.interface import CompiledModel, Slot
from corkage.engines.port_names import publish, read_port_names
from corkage.errors import CorkageError, LoadError
from corkage.tensors.element_types import BY_DATATYPE, STRING, ElementType
from corkage.tensors.ports import Port
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import DATATYPES, NUMPY_TYPES, Array

# It takes an array for each input and gives one for each output, in port order.
RunArrays = Callable[[list[Array]], Iterable[Any]]


class OwnLibraryModel(CompiledModel):
    """A model that its format's own library runs on the CPU, one request at a time in each slot."""

    backend: str
    version: str

    def __init__(self, path: Path, inputs: Iterable[Port], outputs: Iterable[Port]) -> None:
        self.warnings = []
        self.rt_info = {}
        names = read_port_names(path)
        self.inputs = publish(inputs, names.inputs, "input", self.warnings)
        self.outputs = publish(outputs, names.outputs, "output", self.warnings)

    @abstractmethod
    def _new_runner(self) -> RunArrays: ...

    def _as_array(self, tensor: Tensor) -> Array:
        if tensor.datatype != "BYTES":
            return tensor.array
        return np.array([*map(bytes, checked_elements(tensor))], object).reshape(tensor.shape)

    def new_slot(self) -> Slot:
        run = self._new_runner()

        def slot(inputs: Sequence[Tensor]) -> list[Tensor]:
            arrays = list(map(self._as_array, inputs))
            try:
                return list(map(_as_tensor, self.outputs, run(arrays)))
            except CorkageError:
                raise
            except Exception as error:  # Each library has exception classes of its own.
                raise inference_error(error) from None

        return slot

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "backend_version": self.version,
            "execution_devices": ["CPU"],
            "precision": self.precision,
            "properties": {},
        }


def element_type_of(name: str, numpy_type: Any) -> ElementType:
    if (dtype := np.dtype(numpy_type)).kind in "OSU":
        return STRING
    if dtype not in DATATYPES:
        raise LoadError(f"KServe cannot carry {name!r}, whose type is {dtype}")
    return BY_DATATYPE[DATATYPES[dtype]]


def _as_tensor(port: Port, values: Any) -> Tensor:
    if port.datatype == "BYTES":
        elements = np.asarray(values, object)
        return Tensor.from_elements(port.name, elements.flat, elements.shape)
    return Tensor.wrap(port.name, port.datatype, np.asarray(values, NUMPY_TYPES[port.datatype], order="C"))
