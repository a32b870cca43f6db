"""Long arrays of numbers in JSON, which are converted without making an object of each number."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import simdjson

from corkage.tensors.decoding import MAX_RANK, MAX_TENSORS, DecodeBudget
from corkage_client.wire.datatypes import Array

_ARRAY_START = re.compile(rb"\s{0,99}:?\s{0,99}\[")
_DIGITS_AND_SPACE = b"0123456789+- \t\r\n"
# While an array is parsed, each value and each list takes about this many bytes besides its text.
_BYTES_PER_MARK = 32


@dataclass(slots=True, repr=False)
class NumberArray:
    """Regularly nested numbers, as INT64 if none is written as a fraction, and otherwise as FP64."""

    values: Array
    # This is for a datatype that those values might not keep exact.
    text: bytes

    def __repr__(self) -> str:
        return f"an array of the shape {list(self.values.shape)}"


def long_arrays(text: bytes, least_bytes: int) -> Iterator[tuple[int, int]]:
    """Where each long array without strings begins and ends, if it is the whole document or the value of a key.

    The text has not been parsed, so one might lie within a string. The caller has to rule that out.
    """
    position = 0
    # A request has a few keys for each tensor. A list of records has more, and no long arrays.
    for _ in range(1 if re.match(rb"\s*\[", text) else 16 * MAX_TENSORS):
        quote = text.find(b'"', position)
        stop = len(text) if quote < 0 else quote
        if stop - position >= least_bytes and (match := _ARRAY_START.match(text, position)):
            start, brace = match.end() - 1, text.find(b"}", position, stop)
            end = text.rfind(b"]", start, stop if brace < 0 else brace) + 1
            if end - start >= least_bytes and text.find(b"{", start, end) < 0:
                yield start, end
        if quote < 0:
            return
        position = quote + 1


def number_array(document: bytes, start: int, end: int, budget: DecodeBudget) -> NumberArray | None:
    """None unless that part is valid JSON that holds only numbers, in lists of equal length."""
    size = 3 * (end - start) + _BYTES_PER_MARK * (document.count(b",", start, end) + document.count(b"[", start, end))
    budget.need_working_memory(size, "Parsing the JSON", "send tensors as flat arrays, or as binary data")
    marks = (text := document[start:end]).translate(None, _DIGITS_AND_SPACE)
    outline = marks.translate(None, b".eE")
    if not (shape := _shape_of(outline)):
        return None
    code, dtype = ("i", np.int64) if len(marks) == len(outline) else ("d", np.float64)
    budget.reserve(len(text) + 8 * math.prod(shape))
    with suppress(ValueError, TypeError, RuntimeError):
        values = np.frombuffer(simdjson.Parser().parse(text).as_buffer(of_type=code), dtype)
        # The outline of an empty list is that of one with a single value, so this also rules those out.
        return NumberArray(values.reshape(shape), text)
    return None


def _shape_of(outline: bytes) -> list[int] | None:
    """The shape whose brackets and commas these are, if there is one."""
    rank, shape, item = len(outline) - len(outline.lstrip(b"[")), list[int](), b""
    for depth in range(1, rank + 1) if rank <= MAX_RANK else ():
        # The first list that is this deep ends where this many brackets first close at once.
        length = outline.find(b"]" * depth) + depth - (rank - depth)
        shape.insert(0, count := max(1, (length - 1) // (len(item) + 1)))
        item = b"[%b%b]" % ((item + b",") * (count - 1), item)
    return shape if item == outline else None
