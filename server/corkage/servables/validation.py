"""Checks a request's tensors against the ports that they are meant for."""

from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

from corkage.config.model_settings import NO_SEQUENCES
from corkage.errors import InvalidRequest, brief, suggestion
from corkage.tensors.decoding import invalid_input
from corkage.tensors.element_types import ANY_TYPE
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor


def in_port_order(tensors: Sequence[Tensor], ports: Ports) -> list[Tensor]:
    """Exactly one tensor for each port."""
    given = by_port(tensors, ports)
    if len(given) < len(ports):
        if missing := ", ".join(port.name for port in ports.required if port.index not in given):
            raise InvalidRequest(
                f"Invalid number of inputs - Expected: {len(ports)} ({ports}); Actual: {len(given)}; missing: {missing}"
            )
        given = {port.index: port.default for port in ports if port.default is not None} | given
    return [given[index] for index in range(len(given))]


def in_name_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For code that declares no ports."""
    ordered = sorted(tensors, key=attrgetter("name"))
    for one, other in pairwise(ordered):
        if one.name == other.name:
            raise invalid_input(one.name, "Invalid number of inputs", "it is given twice")
    return ordered


def by_port(tensors: Sequence[Tensor], ports: Ports) -> dict[int, Tensor]:
    given: dict[int, Tensor] = {}
    for tensor in tensors:
        port = ports.find(tensor.name)
        if port is None:
            if tensor.name in ("sequence_id", "sequence_control_input"):
                raise InvalidRequest(f"Invalid input {tensor.name} - {NO_SEQUENCES}")
            problem = "Missing input with specific name" if len(tensors) == len(ports) else "Invalid number of inputs"
            hint = suggestion(tensor.name, [port.name for port in ports])
            raise InvalidRequest(f"{problem} - Expected: {ports}; there is no input {brief(tensor.name)}{hint}")
        if port.index in given:
            raise invalid_input(port.name, "Invalid number of inputs", "it is given twice")
        given[port.index] = tensor
    return given


def check_fit(tensor: Tensor, port: Port) -> None:
    if tensor.datatype != port.element_type.datatype and port.element_type is not ANY_TYPE:
        actual = tensor.datatype if tensor.datatype.isalnum() and len(tensor.datatype) < 40 else brief(tensor.datatype)
        raise invalid_input(port.name, "Invalid input precision", f"Expected: {port.datatype}; Actual: {actual}")
    if port.shape.accepts(tensor.shape):
        return
    dimensions, axis = port.shape.dimensions or (), port.batch_axis
    if len(dimensions) != len(tensor.shape):
        problem = "Invalid number of shape dimensions"
    elif axis is not None and not dimensions[axis].accepts(tensor.shape[axis]):
        problem = "Invalid input batch size"
    else:
        problem = "Invalid input shape"
    raise invalid_input(port.name, problem, f"Expected: {port.shape}; Actual: {format_shape(tensor.shape)}")
