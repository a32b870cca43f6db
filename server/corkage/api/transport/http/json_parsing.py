"""Parses the JSON of an inference request, by the quickest route that is right for it."""

import json
import math
from typing import Any

import numpy as np
import orjson
import simdjson

from corkage.errors import InvalidRequest
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES

# From here on, skipping the Python object for each number outweighs simdjson's cost to set up.
_BULK_BYTES = 2**14
_WIDEST = {
    datatype: ("d", np.float64) if datatype in FLOATS else ("u", np.uint64) if "U" in datatype else ("i", np.int64)
    for datatype in NUMPY_TYPES
    if datatype != "BOOL"
}


def parse_request(text: bytes) -> Any:
    """The document. An input's `data` may come as a flat array of 64-bit numbers in place of a list."""
    if len(text) >= _BULK_BYTES and (document := _parse_in_bulk(text)):
        return document
    return parse_json(text)


def parse_json(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if json.detect_encoding(text) == "utf-8" and b"NaN" not in text and b"Infinity" not in text:
            raise InvalidRequest(f"Invalid JSON - {error}") from None
    try:
        # Only the standard library reads these, and the byte-order marks that Windows tools write.
        return json.loads(text, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"Invalid JSON - {error}") from None


def _parse_in_bulk(text: bytes) -> dict[str, Any] | None:
    """None for all but a well-formed request whose data are flat lists of numbers. The other route explains why."""
    try:
        root = simdjson.Parser().parse(text)
        inputs = [_bulk_input(tensor) for tensor in root["inputs"]]
        document = {key: _plain(root[key]) for key in root if key != "inputs"}
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError):
        return None
    # simdjson flattens nested lists without checking them, so every bracket has to be accounted for.
    brackets = 1 + isinstance(document.get("outputs"), list) + sum(1 + ("data" in tensor) for tensor in inputs)
    position = -1
    for _ in range(brackets + 1):
        if (position := text.find(b"[", position + 1)) < 0:
            return document | {"inputs": inputs}
    return None


def _bulk_input(given: Any) -> dict[str, Any]:
    tensor = {key: _plain(given[key]) for key in given if key != "data"}
    if "data" in given:
        code, dtype = _WIDEST[tensor["datatype"]]
        tensor["data"] = np.frombuffer(given["data"].as_buffer(of_type=code), dtype)
    return tensor


def _plain(value: Any) -> Any:
    if isinstance(value, simdjson.Object):
        return value.as_dict()
    return value.as_list() if isinstance(value, simdjson.Array) else value


def _finite(literal: str) -> float:
    number = float(literal)
    if math.isinf(number):
        raise ValueError(f"{literal[:40]} is too large for any datatype")
    return number
