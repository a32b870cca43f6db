"""Brings requests of different lengths to one length, and cuts their answers back."""

from collections.abc import Hashable, Sequence

import numpy as np

from corkage.config.kind_settings import Padding
from corkage.errors import InferenceFailed, LoadError, short_repr
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array, narrow


class Padder:
    """The `padding` setting, fitted to a servable's ports. Inputs are in port order, and outputs in any."""

    def __init__(self, padding: Padding, inputs: Ports, outputs: Ports) -> None:
        """Raises LoadError if the setting does not suit the ports."""
        self._axis, self._outputs = padding.axis, outputs
        padded = [(self._port(inputs, name, "input"), value) for name, value in padding.inputs.items()]
        self._values = {port.index: _fill_value(port, value) for port, value in padded}
        # A handler need not declare its outputs.
        self._trimmed = {self._port(outputs, name, "output").name if outputs else name for name in padding.trim}
        self._left_out = [port for port in inputs if port.index not in self._values and _is_open(port, self._axis)]
        self.warnings = [
            f"padding does not list the input {port.name!r}, so requests that differ on its axis {self._axis} "
            "never share a batch"
            for port in self._left_out
        ]

    def measure(self, inputs: Sequence[Tensor]) -> tuple[int, Hashable]:
        """A request's length, and what else of its shapes has to be equal within a batch.

        The length is zero if the padded inputs disagree or are empty. Padding might make such a request look valid.
        """
        axis, shapes = self._axis, [tensor.shape for tensor in inputs]
        lengths = {shapes[index][axis : axis + 1] for index in self._values}
        length = sum(lengths.pop())
        if lengths or not length:
            return 0, tuple(shape[1:] for shape in shapes)
        # An input that was left out may have to match the length too, and padding must not mend a mismatch.
        matches = [shapes[port.index][axis : axis + 1] == (length,) for port in self._left_out]
        rest = [s[1:axis] + s[axis + 1 :] if index in self._values else s[1:] for index, s in enumerate(shapes)]
        return length, (True, *matches, *rest)

    def pad(self, inputs: Sequence[Tensor], length: int) -> list[Tensor]:
        padded, axis = list(inputs), self._axis
        for index, value in self._values.items():
            tensor, shape = inputs[index], inputs[index].shape
            if shape[axis] < length:
                array = np.full((*shape[:axis], length, *shape[axis + 1 :]), value)
                array[self._up_to(shape[axis])] = tensor.array
                padded[index] = Tensor.wrap(tensor.name, tensor.datatype, array)
        return padded

    def trim(self, outputs: Sequence[Tensor], length: int, padded_length: int) -> list[Tensor]:
        """Raises InferenceFailed rather than give an output that may still hold padding."""
        if length == padded_length:
            return list(outputs)
        return [self._trim(tensor, length, padded_length) for tensor in outputs]

    def _trim(self, tensor: Tensor, length: int, padded_length: int) -> Tensor:
        name, port = tensor.name, self._outputs.find(tensor.name)
        if (port.name if port else name) in self._trimmed:
            if tensor.shape[self._axis : self._axis + 1] != (padded_length,) or tensor.datatype not in NUMPY_TYPES:
                raise InferenceFailed(
                    f"padding cannot trim {name!r}, whose axis {self._axis} is not the input's length"
                )
            tensor = Tensor.wrap(name, tensor.datatype, np.ascontiguousarray(tensor.array[self._up_to(length)]))
        for axis, size in enumerate(tensor.shape):
            if axis and size == padded_length and (port is None or _is_open(port, axis)):
                advice = "list it in trim" if axis == self._axis else f"trim cuts only axis {self._axis}"
                raise InferenceFailed(f"padding would stay on axis {axis} of the output {name!r}; {advice}")
        return tensor

    def _up_to(self, length: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self._axis, slice(length))

    def _port(self, ports: Ports, name: str, side: str) -> Port:
        if not (port := ports.find(name)):
            raise LoadError(f"padding: there is no {side} {short_repr(name)}, only {ports}")
        if port.datatype not in NUMPY_TYPES or not _is_open(port, self._axis):
            raise LoadError(
                f"padding needs numbers with an axis {self._axis} of any size, but the {side} {name!r} is "
                f"{port.datatype} {port.shape}"
            )
        return port


def _is_open(port: Port, axis: int) -> bool:
    dimensions = port.shape.dimensions
    return dimensions is None or (axis < len(dimensions) and not dimensions[axis].fixed)


def _fill_value(port: Port, value: float) -> Array:
    try:
        return narrow(np.array(value), port.datatype)
    except ValueError as error:
        raise LoadError(f"padding: {port.name!r} cannot be padded, since {error}") from None
