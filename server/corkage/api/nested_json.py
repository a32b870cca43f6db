"""Tensors as nested JSON lists, whose nesting gives the shape. Bytes that are not text are `{"b64": ...}`."""

import base64
import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import orjson

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.decoding import MAX_RANK, DecodeBudget, invalid_input
from corkage.tensors.json_arrays import NumberArray
from corkage.tensors.json_parsing import parse_json, tensor_from_number_array
from corkage.tensors.json_values import JSON_BYTES_PER_BYTE, flattened, json_of_each, tensor_from_json
from corkage.tensors.ports import Port
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


def is_base64(value: object) -> bool:
    return type(value) is dict and value.keys() == {"b64"} and type(value["b64"]) is str


def outline(value: Any, levels: int = 2) -> Hashable:
    """A document's keys and lengths without its values, as far as the first item of each list shows them."""
    if type(value) is dict:
        # No protocol has numbers within more levels of objects.
        return (*value, *[outline(each, levels - 1) for each in value.values()]) if levels else None
    lengths = []
    while type(value) is list and value:
        lengths.append(len(value))
        value = value[0]
    return *lengths, outline(value, levels) if type(value) is dict else None


def tensor_from_nested(
    name: str,
    nested: Any,
    port: Port | None,
    budget: DecodeBudget,
    reshape: Callable[[list[int]], list[int]] = list,
    floats: str = "FP32",
) -> Tensor:
    """`reshape` may add axes of one element to the sizes that the nesting gives. `floats` is for an untyped port."""
    if isinstance(nested, NumberArray):
        if not (port and port.datatype in NUMPY_TYPES):
            return tensor_from_nested(name, parse_json(nested.text, budget), port, budget, reshape, floats)
        shape = budget.declare(name, port.datatype, reshape(list(nested.values.shape)))
        return tensor_from_number_array(name, port.datatype, shape, nested, budget)
    sizes: list[int] = []
    first = nested
    while type(first) is list and len(sizes) <= MAX_RANK:
        sizes.append(len(first))
        first = first[0] if first else None
    values, kinds = flattened(name, tuple(sizes), nested if sizes else [nested])
    sizes = reshape(sizes)
    if kinds & {str, dict} or (port and port.datatype == "BYTES"):
        if port and port.datatype != "BYTES" and sizes[1:] == [1]:
            # Each image or string is in a row of its own.
            sizes.pop()
        shape = budget.declare(name, "BYTES", sizes)
        return Tensor.from_elements(name, [element_from_json(name, value) for value in values], shape)
    # Only Python code that declares no inputs leaves the type open.
    guess = "BOOL" if bool in kinds else "INT64" if kinds == {int} else floats
    datatype = port.datatype if port and port.datatype in NUMPY_TYPES else guess
    return tensor_from_json(name, datatype, budget.declare(name, datatype, sizes), values)


def element_from_json(name: str, value: Any) -> bytes:
    try:
        if type(value) is str:
            return value.encode()
        if is_base64(value):
            # TensorFlow Serving takes either alphabet, with or without padding and line breaks.
            letters = "".join(value["b64"].split()).rstrip("=")
            return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        pass
    detail = f'Expected: a string, or {{"b64": ...}} with valid base64; Actual: {short_repr(value)}'
    raise invalid_input(name, "Invalid input value", detail)


def nested_bytes(outputs: Iterable[Tensor]) -> int:
    """About how long their JSON is. Even a tensor with no values has a pair of brackets for each of its rows."""
    return JSON_BYTES_PER_BYTE * sum(each.nbytes or math.prod(takewhile(bool, each.shape)) for each in outputs)


def elements_of(tensor: Tensor) -> list[bytes]:
    try:
        return tensor.elements()
    except ValueError:
        # Python code may give BYTES without their lengths.
        raise needs_kserve(tensor) from None


def needs_kserve(tensor: Tensor) -> InvalidRequest:
    return InvalidRequest(
        f"Output {tensor.name!r} is {tensor.datatype} in a form that this API cannot carry - use KServe v2"
    )


def array_of_output(tensor: Tensor) -> Array:
    """Strings are `bytes` in an array of objects."""
    if tensor.datatype in NUMPY_TYPES:
        return tensor.array
    if tensor.datatype != "BYTES":
        raise needs_kserve(tensor)
    return np.array(elements_of(tensor), object).reshape(tensor.shape)


def as_documents(elements: Array) -> Array:
    """Elements that are JSON already, in a form that is written as it is and not as a string."""
    return np.fromiter(map(orjson.Fragment, elements.flat), object, elements.size).reshape(elements.shape)


def members_json(values: Array, members: int, *, always_encoded: bool = False) -> list[bytes]:
    """The JSON of each member's rows."""
    stacked = values[None] if members == 1 else values.reshape(members, len(values) // members, *values.shape[1:])
    return entries_json(stacked, always_encoded=always_encoded)


def entries_json(values: Array, *, always_encoded: bool = False) -> list[bytes]:
    """The JSON of each entry along the first axis."""
    if values.dtype != object:
        return json_of_each(values)
    texts = [_text_json(element, always_encoded) for element in values.flat]
    return list(map(orjson.dumps, np.array(texts, object).reshape(values.shape).tolist()))


def _text_json(element: object, always_encoded: bool) -> object:
    if not isinstance(element, bytes):
        return element
    with suppress(UnicodeDecodeError):
        if not always_encoded:
            return element.decode()
    return {"b64": base64.b64encode(element).decode()}
