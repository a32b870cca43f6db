"""The inputs and outputs of anything that is served, whichever engine runs it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import total_ordering

from corkage.tensors.element_types import ANY_TYPE, ElementType
from corkage.tensors.layouts import spell_out
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor


@total_ordering
@dataclass(frozen=True, slots=True)
class Port:
    """One input or output of a servable, with its name, element type and the shapes that it accepts."""

    index: int
    name: str
    element_type: ElementType
    shape: PartialShape
    aliases: frozenset[str] = frozenset()
    layout: str = ""
    rt_info: tuple[tuple[str, str], ...] = ()
    # These are the types of the operations that read this port.
    consumers: tuple[str, ...] = ()
    # The default is used when a request leaves this input out.
    default: Tensor | None = field(default=None, compare=False)
    # For BYTES, this may be one of the words in `corkage_client.wire.contents`.
    holds: str = ""

    @property
    def names(self) -> frozenset[str]:
        return self.aliases | {self.name}

    @property
    def datatype(self) -> str:
        return self.element_type.datatype

    @property
    def static_shape(self) -> tuple[int, ...]:
        if not self.shape.is_static:
            raise ValueError(f"{self.name} has the dynamic shape {self.shape}")
        return tuple(self.shape.sizes)

    @property
    def batch_axis(self) -> int | None:
        """The position of N in the layout, or the first axis if there is no layout."""
        axis = (spell_out(self.layout or "N...", self.shape.rank or 0) or "").find("N")
        return None if axis < 0 else axis

    def __lt__(self, other: "Port") -> bool:
        return (self.index, self.name) < (other.index, other.name)


class Ports:
    """All inputs or all outputs, found by index or by any name."""

    def __init__(self, ports: Iterable[Port] = ()) -> None:
        self._ports = tuple(sorted(ports))
        self.names = [port.name for port in self._ports]
        # Otherwise the values of a request may decide which datatype they get.
        self.are_typed = bool(self._ports) and all(port.element_type is not ANY_TYPE for port in self._ports)
        self.holds = {port.name: port.holds for port in self._ports if port.holds}
        # A preferred name wins over another port's alias.
        self._by_name = {alias: port for port in self._ports for alias in port.aliases}
        self._by_name |= {port.name: port for port in self._ports}

    def find(self, name: str) -> Port | None:
        return self._by_name.get(name)

    @property
    def required(self) -> list[Port]:
        return [port for port in self._ports if port.default is None]

    def __getitem__(self, key: int | str) -> Port:
        return self._ports[key] if isinstance(key, int) else self._by_name[key]

    def __iter__(self) -> Iterator[Port]:
        return iter(self._ports)

    def __len__(self) -> int:
        return len(self._ports)

    def __str__(self) -> str:
        return ", ".join(sorted(port.name for port in self._ports)) or "none"
