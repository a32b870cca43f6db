"""The ports that a handler declares."""

from corkage.errors import InferenceFailed, suggestion
from corkage.servables.python.handler import Declared
from corkage.tensors.element_types import BY_DATATYPE, ElementType
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor


def declared_ports(declared: Declared | None, warnings: list[str]) -> Ports:
    ports = []
    for index, (name, datatype, sizes) in enumerate(declared or ()):
        if datatype not in BY_DATATYPE:
            hint = suggestion(datatype.replace("float", "fp"), BY_DATATYPE)
            warnings.append(f"{name!r} is declared with the custom datatype {datatype!r}{hint}")
        ports.append(
            Port(index, name, BY_DATATYPE.get(datatype) or ElementType(datatype, 0, datatype), PartialShape.of(sizes))
        )
    return Ports(ports)


def checked_outputs(outputs: list[Tensor], ports: Ports) -> list[Tensor]:
    for tensor in outputs if ports else ():
        port = ports.find(tensor.name)
        if port is None or port.datatype != tensor.datatype or not port.shape.accepts(tensor.shape):
            declared = f"{port.datatype} {port.shape}" if port else f"only {ports}"
            raise InferenceFailed(f"Python code failed - it gave {tensor}, but declares {declared}")
    return outputs
