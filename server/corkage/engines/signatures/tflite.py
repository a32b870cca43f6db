"""Reads the signatures in a TFLite file, which is a FlatBuffer."""

import struct

from corkage.engines.signatures.signature import DEFAULT_SIGNATURE, Signature

# These are the field numbers in the tables of TFLite's schema.
_SUBGRAPHS, _SIGNATURES = 2, 7
_INPUTS, _OUTPUTS, _KEY, _SUBGRAPH_INDEX = 0, 1, 2, 4
_PORT_NAME, _TENSOR_INDEX = 0, 1
_TENSORS, _TENSOR_NAME = 0, 3


class _Table:
    """A FlatBuffer table, whose fields are read by number."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self._content, self.pointer = content, pointer
        self.start = pointer + self._read("<I", pointer)
        self._fields = self.start - self._read("<i", self.start)

    def number(self, index: int) -> int:
        return self._read("<I", place) if (place := self._place(index)) else 0

    def text(self, index: int) -> str:
        start, length = self._vector(index)
        return self._content[start : start + length].decode()

    def tables(self, index: int) -> list["_Table"]:
        start, length = self._vector(index)
        return [_Table(self._content, start + 4 * each) for each in range(length)]

    def _vector(self, index: int) -> tuple[int, int]:
        if not (place := self._place(index)):
            return 0, 0
        start = place + self._read("<I", place)
        return start + 4, self._read("<I", start)

    def _place(self, index: int) -> int:
        """The position of a field in the file, or zero if the field is left out."""
        entry = 4 + 2 * index
        offset = self._read("<H", self._fields + entry) if entry < self._read("<H", self._fields) else 0
        return offset and self.start + offset

    def _read(self, kind: str, place: int) -> int:
        value: int = struct.unpack_from(kind, self._content, place)[0]
        return value


def tflite_signature(content: bytes) -> Signature:
    try:
        return _signature(content)
    except (struct.error, IndexError, UnicodeDecodeError):
        # OpenVINO reports the error when it reads the file.
        return Signature()


def _signature(content: bytes) -> Signature:
    model = _Table(content, 0)
    signatures = {each.text(_KEY): each for each in model.tables(_SIGNATURES)}
    if not signatures:
        return Signature()
    name = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in signatures else next(iter(signatures))
    subgraphs = model.tables(_SUBGRAPHS)
    first, own = subgraphs[0], subgraphs[signatures[name].number(_SUBGRAPH_INDEX)]
    tensors = own.tables(_TENSORS)
    inputs, outputs = (
        {
            port.text(_PORT_NAME): tensors[port.number(_TENSOR_INDEX)].text(_TENSOR_NAME)
            for port in signatures[name].tables(side)
        }
        for side in (_INPUTS, _OUTPUTS)
    )
    others = tuple(sorted(signatures.keys() - {name}))
    return Signature(name, others, inputs, outputs, rewritten=None if own is first else _swapped(content, first, own))


def _swapped(content: bytes, one: _Table, other: _Table) -> bytes:
    """The file with two subgraphs swapped, because OpenVINO always serves the first, whatever its signature."""
    changed = bytearray(content)
    for place, table in ((one, other), (other, one)):
        struct.pack_into("<I", changed, place.pointer, table.start - place.pointer)
    return bytes(changed)
