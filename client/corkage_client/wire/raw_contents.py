"""Moves raw tensor data into and out of serialised gRPC messages.

Protobuf copies a bytes field twice in each direction. Handling these fields by hand takes no copy to read them and
one to write them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

RAW_INPUTS_FIELD = 7
RAW_OUTPUTS_FIELD = 6

_LENGTH_DELIMITED = 2
# Past this many fields, protobuf's own parser is quicker than a loop in Python.
_MOST_FIELDS = 256
# Below this, protobuf's two copies take less time than finding the raw contents in Python.
_WORTH_SPLITTING_BYTES = 2**16


def field_header(number: int, length: int) -> bytes:
    """The tag and length that precede a bytes or message field whose number is below 16."""
    header = [number << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def raw_fields(number: int, contents: Iterable[memoryview]) -> list[bytes | memoryview]:
    """Pieces that, joined after a serialised message, add `contents` to its repeated bytes field."""
    pieces: list[bytes | memoryview] = []
    for content in contents:
        pieces += field_header(number, content.nbytes), content
    return pieces


def parse_with_raw_fields(
    parse: Callable[[Any], Any], data: bytes | bytearray | memoryview, number: int
) -> tuple[Any, Sequence[bytes | memoryview]]:
    """The message, and the values of its repeated bytes field. `parse` gets the bytes of the rest."""
    if len(data) >= _WORTH_SPLITTING_BYTES and (split := split_raw_fields(data, number)) and split[1]:
        return parse(split[0]), split[1]
    message = parse(data)
    return message, message.raw_input_contents if number == RAW_INPUTS_FIELD else message.raw_output_contents


def split_raw_fields(message: bytes | bytearray | memoryview, number: int) -> tuple[bytes, list[memoryview]] | None:
    """The message without one repeated bytes field, and views of that field's values.

    None means that the message is unusual or malformed, and is best left to protobuf.
    """
    view = memoryview(message)
    others: list[memoryview] = []
    contents: list[memoryview] = []
    start = 0
    for _ in range(_MOST_FIELDS):
        if start == len(message):
            return b"".join(others), contents
        tag = message[start]
        if tag & 0x87 != _LENGTH_DELIMITED:
            return None
        length = 0
        for width, byte in enumerate(message[start + 1 : start + 6], 1):
            length |= (byte & 0x7F) << 7 * (width - 1)
            if byte < 0x80:
                break
        else:
            return None
        end = start + 1 + width + length
        if end > len(message):
            return None
        if tag >> 3 == number:
            contents.append(view[end - length : end])
        else:
            others.append(view[start:end])
        start = end
    return None
