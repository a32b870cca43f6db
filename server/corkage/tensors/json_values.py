"""A tensor's fields in JSON, both ways. Every bit is kept, and what does not fit is refused."""

import json
import math
import struct
from itertools import chain
from typing import Any

import numpy as np
import orjson

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.decoding import NO_BASE64, check_value_count, invalid_input, looks_like_base64, tensor_from_numbers
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# Writing a tensor as JSON takes about this many times its size.
JSON_BYTES_PER_BYTE = 8

_WHOLE, _BOOLEAN = frozenset({int}), frozenset({bool})
_NUMBER = frozenset({int, float})
_JSON_TYPES = {"BOOL": (frozenset({bool}), "true or false"), "BYTES": (frozenset({str}), "strings")}
_JSON_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false", int: "a whole number"}
_STRUCT_CODES = {datatype: dtype.char for datatype, dtype in NUMPY_TYPES.items()} | {"INT64": "q", "UINT64": "Q"}
_PACKED_DIRECTLY = NUMPY_TYPES.keys() - {"BOOL", "BF16"}
_HALVES = frozenset({NUMPY_TYPES["FP16"], NUMPY_TYPES["BF16"]})
_LARGEST_EXACT_FLOAT = 2**53


def json_field(parent: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    value = parent.get(key)
    if type(value) is kind:
        if isinstance(value, str) and not value.isascii() and any("\ud800" <= letter <= "\udfff" for letter in value):
            raise InvalidRequest(f"Invalid JSON structure - {key!r} of {where} is not valid Unicode")
        return value
    if value is None and default is not None:
        return default
    actual = short_repr(value) if key in parent else "no such key"
    raise InvalidRequest(
        f"Invalid JSON structure - Expected: {key!r} of {where} as {_JSON_NAMES[kind]}; Actual: {actual}"
    )


def json_shape(name: str, entry: dict[str, Any]) -> list[int]:
    sizes = entry.get("shape")
    if type(sizes) is not list or not _WHOLE.issuperset(map(type, sizes)):
        raise invalid_input(
            name, "Invalid input shape", f"Expected: an array of whole numbers; Actual: {short_repr(sizes)}"
        )
    return sizes


def tensor_from_json(name: str, datatype: str, shape: tuple[int, ...], data: Any) -> Tensor:
    # The usual case takes one step, since `struct` checks the count, the types and the range as it converts.
    if type(data) is list and datatype in _PACKED_DIRECTLY and _BOOLEAN.isdisjoint(map(type, data)):
        try:
            packed = struct.pack(f"<{math.prod(shape)}{_STRUCT_CODES[datatype]}", *data)
            return Tensor.wrap(name, datatype, np.ndarray(shape, NUMPY_TYPES[datatype], packed))
        except (OverflowError, struct.error):
            pass
    if datatype not in NUMPY_TYPES and datatype != "BYTES":
        allowed = "binary data" if datatype in BY_DATATYPE else f"one of {', '.join(NUMPY_TYPES)}, BYTES"
        raise invalid_input(
            name, "Invalid input precision", f"Expected: {allowed}; Actual: JSON of {short_repr(datatype)}"
        )
    if type(data) is not list:
        raise invalid_input(name, "Invalid input value", f"Expected: data as an array; Actual: {_shown(data)}")

    values, kinds = flattened(name, shape, data)
    allowed_kinds, allowed = _JSON_TYPES.get(datatype, (_NUMBER, "numbers"))
    if not kinds <= allowed_kinds:
        stray = next(value for value in values if type(value) not in allowed_kinds)
        raise invalid_input(name, "Invalid input value", f"Expected: {allowed} for {datatype}; Actual: {_shown(stray)}")
    check_value_count(name, shape, len(values))
    try:
        if datatype == "BYTES":
            return Tensor.from_elements(name, values, shape)
        if datatype == "BF16":
            return tensor_from_numbers(name, datatype, shape, np.array(values, np.float64))
        if float in kinds and datatype not in FLOATS:
            values = list(map(_whole, values))
        # `struct` converts and checks the range in one pass, several times quicker than NumPy on a short list.
        array = np.empty(shape, NUMPY_TYPES[datatype])
        struct.pack_into(f"<{len(values)}{_STRUCT_CODES[datatype]}", array.data, 0, *values)
        return Tensor.wrap(name, datatype, array)
    except (OverflowError, ValueError, struct.error) as error:
        raise invalid_input(name, "Invalid input value", _misfit(values, datatype) or str(error)) from None


def _shown(refused: object) -> str:
    if refused is None or type(refused) is bool:
        return json.dumps(refused)
    return short_repr(refused) + f". {NO_BASE64}" * looks_like_base64(refused)


def flattened(name: str, shape: tuple[int, ...], values: list[Any]) -> tuple[list[Any], set[type]]:
    """Nesting need not follow the shape, as in OVMS, but it has to be regular."""
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1 or len(set(map(len, values))) > 1:
            detail = (
                f"Expected: a flat array, or rows of equal length for {format_shape(shape)}; Actual: ragged nesting"
            )
            raise invalid_input(name, "Invalid input value", detail)
        values = list(chain.from_iterable(values))
    return values, kinds


def _whole(number: float) -> int:
    if isinstance(number, float) and not (number.is_integer() and abs(number) < _LARGEST_EXACT_FLOAT):
        raise ValueError
    return int(number)


def _misfit(values: list[Any], datatype: str) -> str | None:
    if datatype in FLOATS:
        return (
            f"{short_repr(max(filter(lambda value: abs(value) < math.inf, values), key=abs))} does not fit {datatype}"
        )
    if datatype == "BYTES":
        return None
    limits = np.iinfo(NUMPY_TYPES[datatype])
    for value in values:
        try:
            fits = limits.min <= _whole(value) <= limits.max
        except ValueError:
            fits = False
        if not fits:
            return f"Expected: integers from {limits.min} to {limits.max} for {datatype}; Actual: {short_repr(value)}"
    return None


def joined_from_json(first: Tensor, values: list[Any]) -> Tensor:
    """The rows of several requests, from the JSON of each, of which the first has become `first`.

    Nesting has to be regular, so each request has as many values as the first.
    """
    rows, *others = first.shape
    return tensor_from_json(first.name, first.datatype, (len(values) * rows, *others), values)


def json_data(tensor: Tensor, members: int) -> list[bytes]:
    """Each member's values as a flat array."""
    datatype = tensor.datatype
    if datatype == "BYTES":
        texts = _texts(tensor)
        count = len(texts) // members
        return [orjson.dumps(texts[member * count : (member + 1) * count]) for member in range(members)]
    if datatype not in NUMPY_TYPES:
        raise _needs_binary(tensor, f"is {datatype}")
    values = tensor.array.ravel()
    return [numbers_json(values)] if members == 1 else json_of_each(values.reshape(members, len(values) // members))


def json_of_each(values: Array) -> list[bytes]:
    """The JSON of each entry along the first axis."""
    values = np.ascontiguousarray(values, np.float32 if values.dtype in _HALVES else None)
    if len(values) > 1 and values.size:
        text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" not in text:
            # Only between two entries do all of their brackets close.
            closing, opening = b"]" * (values.ndim - 1), b"[" * (values.ndim - 1)
            return text[1:-1].replace(b"%b,%b" % (closing, opening), b"%b\n%b" % (closing, opening)).split(b"\n")
    return list(map(numbers_json, values))


def numbers_json(values: Array) -> bytes:
    """The JSON is nested as the array is."""
    if values.dtype in _HALVES:
        values = values.astype(np.float32)
    if not values.ndim:
        # orjson takes an array of any integer type, but not every type of scalar.
        return numbers_json(values.reshape(1))[1:-1]
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes NaN and the infinities as null, and no number holds an `n`.
    return json.dumps(values.tolist(), separators=(",", ":")).encode() if b"n" in text else text


def _texts(tensor: Tensor) -> list[str]:
    try:
        return [element.decode() for element in tensor.elements()]
    except UnicodeDecodeError:
        raise _needs_binary(tensor, "holds bytes that are not UTF-8") from None
    except ValueError:
        raise _needs_binary(tensor, f"is not {math.prod(tensor.shape)} length-prefixed elements") from None


def _needs_binary(tensor: Tensor, problem: str) -> InvalidRequest:
    return InvalidRequest(
        f"Output {tensor.name!r} {problem}, which JSON cannot carry - ask for it as binary data, with the parameter "
        '"binary_data_output": true'
    )
