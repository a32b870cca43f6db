"""Element types, under OpenVINO's names, with their widths and their names on the wire."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ElementType:
    """An element type, with OpenVINO's `name` for it (`f32`) and KServe's `datatype` (`FP32`)."""

    name: str
    bits: int
    datatype: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Ports are pickled between processes, and must arrive with the same objects that code compares with `is`."""
        return _unpickled, (self.name, self.bits, self.datatype)


ELEMENT_TYPES = {
    name: ElementType(name, bits, datatype)
    for name, bits, datatype in [
        ("boolean", 8, "BOOL"),
        ("u1", 1, "UINT1"),
        ("u2", 2, "UINT2"),
        ("u3", 3, "UINT3"),
        ("u4", 4, "UINT4"),
        ("u6", 6, "UINT6"),
        ("u8", 8, "UINT8"),
        ("u16", 16, "UINT16"),
        ("u32", 32, "UINT32"),
        ("u64", 64, "UINT64"),
        ("i4", 4, "INT4"),
        ("i8", 8, "INT8"),
        ("i16", 16, "INT16"),
        ("i32", 32, "INT32"),
        ("i64", 64, "INT64"),
        ("nf4", 4, "NF4"),
        ("f4e2m1", 4, "F4E2M1"),
        ("f8e4m3", 8, "F8E4M3"),
        ("f8e5m2", 8, "F8E5M2"),
        ("f8e8m0", 8, "F8E8M0"),
        ("f16", 16, "FP16"),
        ("bf16", 16, "BF16"),
        ("f32", 32, "FP32"),
        ("f64", 64, "FP64"),
        # The width is that of the object that an engine holds for each string, not counting its text.
        ("string", 256, "BYTES"),
        # This is the type of a port that accepts any type.
        ("dynamic", 0, "INVALID"),
    ]
}
ANY_TYPE = ELEMENT_TYPES["dynamic"]
STRING = ELEMENT_TYPES["string"]
BY_DATATYPE = {kind.datatype: kind for kind in ELEMENT_TYPES.values() if kind is not ANY_TYPE}


def find_element_type(spelling: str) -> ElementType | None:
    """Takes `f32` or `FP32`, in any letter case."""
    return ELEMENT_TYPES.get(spelling.lower()) or BY_DATATYPE.get(spelling.upper())


def _unpickled(name: str, bits: int, datatype: str) -> ElementType:
    # A handler may declare a datatype of its own, which is not in the table.
    copy = ElementType(name, bits, datatype)
    return ELEMENT_TYPES[name] if ELEMENT_TYPES.get(name) == copy else copy
