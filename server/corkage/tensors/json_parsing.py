"""Parses the JSON that clients send, and charges it for the objects that it becomes before it makes them."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.decoding import DecodeBudget, check_value_count, tensor_from_numbers
from corkage.tensors.json_values import tensor_from_json
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# A shorter text cannot become much, and is parsed quickest in one go.
LONG_BYTES = 2**14
_CHUNK_BYTES = 2**18
# Each of these characters stands for a value, which takes about this many bytes while it is parsed and converted.
_OBJECT_BYTES = {b",": 72, b"[": 96, b"{": 96, b":": 96, b'"': 32}
_DATA = re.compile(rb'"data"\s{0,99}:\s{0,99}\[')
_WIDEST = {
    datatype: ("d", np.float64) if datatype in FLOATS else ("u", np.uint64) if "U" in datatype else ("i", np.int64)
    for datatype in NUMPY_TYPES
}


class _LongArray(NamedTuple):
    """The text between the brackets of a flat array without strings, which never has to become Python objects."""

    text: bytes
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        start = self.start
        while (comma := self.text.find(b",", start + _CHUNK_BYTES, self.end)) >= 0:
            yield b"[%b]" % self.text[start:comma]
            start = comma + 1
        yield b"[%b]" % self.text[start : self.end]


def parse_inference_request(body: bytes | bytearray | memoryview, budget: DecodeBudget) -> Any:
    """KServe's document. Long flat `data` is left as text, for `tensor_from_data` to convert piece by piece."""
    if len(body) < LONG_BYTES:
        return _loads(bytes(body))
    budget.reserve(len(body))
    skeleton, arrays = _cut_out_long_arrays(text := bytes(body))
    with suppress(InvalidRequest, LookupError, TypeError, AttributeError):
        if arrays:
            document = parse_json(skeleton, budget)
            holders = [entry for entry in document["inputs"] if type(entry.get("data")) is dict]
            # Otherwise an array stood somewhere else, and the whole text is parsed so that the error can say where.
            if [entry["data"] for entry in holders] == [{"": index} for index in range(len(arrays))]:
                for entry, array in zip(holders, arrays, strict=True):
                    entry["data"] = array
                return document
    return parse_json(text, budget)


def _cut_out_long_arrays(text: bytes) -> tuple[bytes, list[_LongArray]]:
    """The text with a numbered object in place of each array that was cut out, and those arrays."""
    pieces: list[bytes] = []
    arrays: list[_LongArray] = []
    copied = position = 0
    while (match := _DATA.search(text, position)) and (position := text.find(b"]", start := match.end())) >= 0:
        if position - start >= LONG_BYTES and all(text.find(mark, start, position) < 0 for mark in b'[{"'):
            pieces += text[copied : start - 1], b'{"":%d}' % len(arrays)
            arrays.append(_LongArray(text, start, position))
            copied = position + 1
    return b"".join([*pieces, text[copied:]]), arrays


def parse_json(body: bytes | bytearray | memoryview, budget: DecodeBudget) -> Any:
    if len(body) >= LONG_BYTES:
        # The parser copies the text, and its strings are copied again.
        budget.reserve(3 * len(body))
        body = bytes(body)
        size = sum(body.count(mark) * size for mark, size in _OBJECT_BYTES.items())
        budget.need_working_memory(size, "Parsing the JSON", "send tensors as flat arrays, or as binary data")
    return _loads(bytes(body))


def tensor_from_data(name: str, datatype: str, shape: tuple[int, ...], data: Any, budget: DecodeBudget) -> Tensor:
    """An input from its `data` in a document of `parse_inference_request`."""
    if not isinstance(data, _LongArray):
        return tensor_from_json(name, datatype, shape, data)
    if datatype not in NUMPY_TYPES:
        return tensor_from_json(name, datatype, shape, _loads(next(data.chunks())))
    # Each value takes at least two characters, so a false shape reserves no more than the text can fill.
    count = min(math.prod(shape), (data.end - data.start) // 2 + 1)
    budget.reserve(count * NUMPY_TYPES[datatype].itemsize)
    values, filled = np.empty(count, NUMPY_TYPES[datatype]), 0
    for chunk in data.chunks():
        part = _numbers(name, datatype, chunk)
        if not part.size and len(chunk) < data.end - data.start + 2:
            raise InvalidRequest("Invalid JSON - an array has a comma with no value beside it")
        if filled + part.size <= count:
            values[filled : filled + part.size] = part
        filled += part.size
    check_value_count(name, shape, filled)
    return Tensor.wrap(name, datatype, values.reshape(shape))


def _numbers(name: str, datatype: str, text: bytes) -> Array:
    # simdjson makes no object for each number. What it refuses may still be valid, such as NaN, or 1.0 as an integer.
    with suppress(ValueError, TypeError, RuntimeError):
        if datatype != "BOOL":
            code, dtype = _WIDEST[datatype]
            wide = np.frombuffer(simdjson.Parser().parse(text).as_buffer(of_type=code), dtype)
            return tensor_from_numbers(name, datatype, wide.shape, wide).array
    try:
        values = _loads(text)
    except InvalidRequest as error:
        # The parser's position would be one within this piece of the array, so the input is named instead.
        raise InvalidRequest(f"{str(error).partition(': line')[0]}; input name: {short_repr(name)}") from None
    return tensor_from_json(name, datatype, (len(values),), values).array


def _loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if not text.startswith(BOM_UTF8) and b"NaN" not in text and b"Infinity" not in text:
            raise InvalidRequest(f"Invalid JSON - {error}") from None
    try:
        # Only the standard library reads NaN, the infinities, and the byte-order mark that Windows tools write.
        return json.loads(text.decode("utf-8-sig"), parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"Invalid JSON - {error}") from None


def _finite(literal: str) -> float:
    number = float(literal)
    if math.isinf(number):
        raise ValueError(f"{literal[:40]} is too large for any datatype")
    return number
