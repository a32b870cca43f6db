"""The ports that a handler declares."""

from corkage.errors import InferenceFailed, suggestion
from corkage.servables.python.declarations import ANY_DATATYPE, HELD_AS_BYTES, Declared
from corkage.tensors.element_types import ANY_TYPE, BY_DATATYPE, STRING, ElementType
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import ANY_SHAPE, PartialShape
from corkage.tensors.tensor import Tensor


def declared_ports(declared: Declared | None, warnings: list[str]) -> Ports:
    ports = []
    for index, (name, datatype, sizes) in enumerate(declared or ()):
        holds = HELD_AS_BYTES.get(datatype, "")
        known = STRING if holds else ANY_TYPE if datatype == ANY_DATATYPE else BY_DATATYPE.get(datatype)
        if not known:
            hint = suggestion(datatype.replace("float", "fp"), BY_DATATYPE)
            warnings.append(f"{name!r} is declared with the custom datatype {datatype!r}{hint}")
        shape = ANY_SHAPE if sizes is None else PartialShape.of(sizes)
        ports.append(Port(index, name, known or ElementType(datatype, 0, datatype), shape, holds=holds))
    return Ports(ports)


def checked_outputs(outputs: list[Tensor], ports: Ports) -> list[Tensor]:
    for tensor in outputs if ports else ():
        port = ports.find(tensor.name)
        if port is None or port.datatype != tensor.datatype or not port.shape.accepts(tensor.shape):
            declared = f"{port.datatype} {port.shape}" if port else f"only {ports}"
            raise InferenceFailed(f"Python code failed - it gave {tensor}, but declares {declared}")
    return outputs
