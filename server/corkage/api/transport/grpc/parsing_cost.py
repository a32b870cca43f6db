"""Charges a protobuf message for the memory that parsing it would take, which can be fifty times its size."""

from contextlib import suppress

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from corkage.api.transport.grpc.methods import Parsed, parse
from corkage.api.transport.messages import Body
from corkage.errors import TooLarge
from corkage.tensors.decoding import DecodeBudget

# A smaller message cannot become more than a few megabytes.
_WORTH_WALKING_BYTES = 2**16
# This is twice what the largest number of tensors, each of the highest rank, takes in TensorFlow Serving's form.
_MOST_SUBMESSAGES = 2**18
_SUBMESSAGE_BYTES, _FIELD_BYTES = 160, 48
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_KEEP_THEIR_SIZE = {getattr(FieldDescriptor, f"TYPE_{name}") for name in ("BYTES", "STRING", "FLOAT", "DOUBLE")}
_WIDE = {FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64}


def parse_within(message_type: type[Parsed], data: Body, budget: DecodeBudget) -> Parsed:
    if len(data) >= _WORTH_WALKING_BYTES:
        _Walk(message_type, data, budget)
        # Its bytes are copied into the message, and from there into tensors.
        budget.reserve(2 * len(data))
    return parse(message_type, data)


class _Walk:
    """Goes through the wire format without making objects. It stops where the parser will find the message broken."""

    def __init__(self, message_type: type[Message], data: Body, budget: DecodeBudget) -> None:
        self._data, self._budget, self._cost, self._submessages = data, budget, 0, 0
        with suppress(IndexError):
            self._message(message_type.DESCRIPTOR, 0, len(data))  # type: ignore[arg-type]
        self._charge()

    def _charge(self) -> None:
        if self._submessages > _MOST_SUBMESSAGES:
            raise TooLarge(f"Request too large - Expected: at most {_MOST_SUBMESSAGES} tensors, axes and parameters")
        self._budget.need_working_memory(self._cost, "Parsing the message", "send tensors as raw contents")

    def _message(self, descriptor: Descriptor, position: int, end: int) -> None:
        fields, charged = descriptor.fields_by_number, self._cost
        while position < end:
            tag, position = self._varint(position)
            self._cost += _FIELD_BYTES
            if tag & 7 == _LENGTH_DELIMITED:
                length, start = self._varint(position)
                position = min(start + length, end)
                if (field := fields.get(tag >> 3 & 2**29 - 1)) and field.message_type:
                    self._cost, self._submessages = self._cost + _SUBMESSAGE_BYTES, self._submessages + 1
                    self._message(field.message_type, start, position)
                elif field and field.type not in _KEEP_THEIR_SIZE:
                    self._cost += self._packed_cost(field, start, position)
            elif tag & 7 == _VARINT:
                _, position = self._varint(position)
            else:
                position += _FIXED_WIDTHS.get(tag & 7, 0)
            if self._cost - charged > 2**20:
                charged = self._cost
                self._charge()

    def _packed_cost(self, field: FieldDescriptor, start: int, end: int) -> int:
        """Each number ends with a byte below 128. Its array doubles as it grows, and keeps the outgrown ones."""
        values = np.count_nonzero(np.frombuffer(self._data, np.uint8, end - start, start) < 128)
        return int(values) * (2 if field.type == FieldDescriptor.TYPE_BOOL else 16 if field.type in _WIDE else 8)

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte, position = self._data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
        raise IndexError
