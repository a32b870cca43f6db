"""Parses the JSON that clients send, and charges it for the objects that it becomes before it makes them."""

import json
import math
import secrets
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.decoding import DecodeBudget, check_value_count, tensor_from_numbers
from corkage.tensors.json_arrays import NumberArray, long_arrays, number_array
from corkage.tensors.json_values import tensor_from_json
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# A shorter text cannot become much, and is parsed quickest in one go.
LONG_BYTES = 2**14
_CHUNK_BYTES = 2**18
# Each of these characters stands for a value, which takes about this many bytes while it is parsed and converted.
_OBJECT_BYTES = {b",": 72, b"[": 96, b"{": 96, b":": 96, b'"': 32}
_MARK = secrets.token_hex(16)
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
    """A request's document. A long array of an input's numbers becomes a NumberArray.

    KServe's flat `data` is left as text instead, for `tensor_from_data` to convert piece by piece.
    """
    if len(body) < LONG_BYTES:
        return _loads(bytes(body))
    budget.reserve(len(body))
    if spans := list(long_arrays(text := bytes(body), LONG_BYTES)):
        with suppress(InvalidRequest):
            if (document := _with_long_arrays(text, spans, budget)) is not None:
                return document
    # The whole text is parsed if an array is unusual or stands somewhere else, so that an error can say where.
    return parse_json(text, budget)


def _with_long_arrays(text: bytes, spans: list[tuple[int, int]], budget: DecodeBudget) -> Any:
    """Parses the text with a mark in place of each array, which no client can guess, and then puts the arrays in."""
    marks, pieces, copied = [f"{_MARK}{index}" for index in range(len(spans))], list[bytes](), 0
    for mark, (start, end) in zip(marks, spans, strict=True):
        pieces += text[copied:start], b'"%b"' % mark.encode()
        copied = end
    root = {"": parse_json(b"".join([*pieces, text[copied:]]), budget)}
    unplaced = dict(zip(marks, spans, strict=True))
    for holder, key, is_data in _places_of_values(root):
        if type(holder.get(key)) is str and (span := unplaced.pop(holder[key], None)):
            start, end = span
            is_flat = is_data and text.find(b"[", start + 1, end) < 0 and text.find(b"]", start, end - 1) < 0
            holder[key] = _LongArray(text, start + 1, end - 1) if is_flat else number_array(text, start, end, budget)
            if holder[key] is None:
                return None
    return None if unplaced else root[""]


def _places_of_values(root: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """Where the protocols have an input's values, and whether that is KServe's `data`."""
    yield root, "", False
    if type(document := root[""]) is not dict:
        return
    if type(inputs := document.get("inputs")) is list:
        yield from ((entry, "data", True) for entry in inputs if type(entry) is dict)
    else:
        for holder in [document, inputs] if type(inputs) is dict else [document]:
            yield from ((holder, key, False) for key in holder)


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
    if isinstance(data, NumberArray):
        return tensor_from_number_array(name, datatype, shape, data, budget)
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


def tensor_from_number_array(
    name: str, datatype: str, shape: tuple[int, ...], array: NumberArray, budget: DecodeBudget
) -> Tensor:
    if datatype in FLOATS or (datatype in NUMPY_TYPES and "INT" in datatype and array.values.dtype == np.int64):
        return tensor_from_numbers(name, datatype, shape, array.values)
    return tensor_from_json(name, datatype, shape, parse_json(array.text, budget))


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
