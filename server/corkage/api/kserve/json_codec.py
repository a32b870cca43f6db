"""The body of a KServe inference call: JSON, optionally followed by binary tensors."""

import json
import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

from corkage.api.kserve.outlines import BoundedCache, RequestSignature
from corkage.api.kserve.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.api.transport.compression import Body
from corkage.api.transport.http.json_parsing import parse_request
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferRequest
from corkage.tensors.decoding import DecodeBudget, check_tensor_count, invalid_input, raw_size, tensor_from_raw
from corkage.tensors.json_values import json_field, json_shape, tensor_from_json
from corkage.tensors.parameters import Parameters
from corkage.tensors.shared_memory import SharedInput, SharedTensors
from corkage.tensors.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
_NONE: dict[str, Any] = {}
# Later versions write equal values differently, depending on what else refers to them.
_MARSHAL_VERSION = 2

# Tells for an output's name whether it is wanted as binary data. None if none is.
IsBinary = Callable[[str], bool] | None
Decoded = tuple[InferRequest, IsBinary]


class _Input(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    # Its place among the document's inputs, or the part of the body's tail that holds it.
    source: int | slice


class RequestDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._outlines: BoundedCache[tuple[RequestSignature[_Input], IsBinary]] = BoundedCache()

    def decode(self, name: str, version: str, body: Body, json_length: int | None) -> Decoded:
        end = len(body) if json_length is None else json_length
        document = _parse_json(body, end, json_length)
        values, request_id = _take_values(document), ""
        if "id" in document:
            request_id = json_field(document, "id", str, "the request", "")
            del document["id"]
        try:
            key = marshal.dumps(document, _MARSHAL_VERSION), len(body) - end
        except ValueError:
            raise InvalidRequest("Invalid JSON - it is nested too deeply") from None
        outline, is_binary = self._outlines.get(key) or self._outlines.keep(
            key, len(key[0]), lambda: _outline(document, _Tail(key[1], json_length), DecodeBudget(self._max_bytes))
        )
        inputs = [
            tensor_from_raw(input_name, datatype, shape, memoryview(body)[end:][source])
            if isinstance(source, slice)
            else tensor_from_json(input_name, datatype, shape, values[source])
            for input_name, datatype, shape, source in outline.inputs
        ]
        request = InferRequest(name, version, inputs, outline.outputs, outline.parameters, request_id, outline.shared)
        return request, is_binary

    def decode_bare_tensor(self, name: str, version: str, body: Body, ports: list[dict[str, Any]]) -> Decoded:
        """Triton's form with no JSON at all, where the model's one input says what the bytes are."""
        if len(ports) != 1 or ports[0]["shape"][1:].count(-1) > 1:
            raise InvalidRequest(f"Invalid {HEADER_LENGTH} - 0 suits only a model with one input and one free size")
        input_name, datatype, shape = ports[0]["name"], ports[0]["datatype"], list(ports[0]["shape"])
        if datatype == "BYTES":
            tensor = Tensor.from_elements(input_name, [bytes(body)], [1] * len(shape))
        else:
            if shape.count(-1) > 1:
                shape[0] = 1
            unit = raw_size(datatype, [abs(size) for size in shape]) or 1
            sizes = [len(body) // unit if size < 0 else size for size in shape]
            declared = DecodeBudget(self._max_bytes).declare(input_name, datatype, sizes)
            tensor = tensor_from_raw(input_name, datatype, declared, memoryview(body))
        return InferRequest(name, version, [tensor]), lambda _: True


def _parse_json(body: Body, end: int, json_length: int | None) -> dict[str, Any]:
    if end > len(body):
        raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: at most the body's {len(body)} bytes; Actual: {end}")
    try:
        document = parse_request(bytes(body[:end]))
    except InvalidRequest:
        if (true_length := _true_json_length(body, has_header=json_length is not None)) in (None, end):
            raise
        actual = "no such header" if json_length is None else json_length
        raise InvalidRequest(
            f"Invalid {HEADER_LENGTH} - Expected: {true_length}, the JSON's length; Actual: {actual}"
        ) from None
    if type(document) is not dict:
        raise InvalidRequest(f'Invalid JSON structure - Expected: {{"inputs": [...]}}; Actual: {short_repr(document)}')
    return document


def _true_json_length(body: Body, *, has_header: bool) -> int | None:
    """Where the JSON ends, if tensors were meant to follow it."""
    start = str(body[: 2**20], "latin-1")
    try:
        end = json.JSONDecoder().raw_decode(start)[1]
    except (ValueError, RecursionError):
        return None
    return end if has_header or "binary_data_size" in start[:end] else None


def _take_values(document: dict[str, Any]) -> list[Any]:
    """Each input's data. In the document, `data` then only says whether there was any."""
    values = []
    try:
        for entry in document["inputs"]:
            values.append(data := entry.get("data"))
            entry["data"] = data is not None
    except (KeyError, TypeError, AttributeError):
        # Outlining it will say what is wrong.
        pass
    return values


class _Tail:
    """Shares out the bytes after the JSON."""

    def __init__(self, size: int, json_length: int | None) -> None:
        self._size, self._has_header, self.left = size, bool(json_length), size

    def take(self, name: str, size: int) -> slice:
        if not 0 <= size <= self.left:
            actual = f"{self.left} left in the body" if self._has_header else f"no {HEADER_LENGTH} header, so none"
            raise invalid_input(name, "Invalid binary data size", f"Expected: {size} bytes; Actual: {actual}")
        start, self.left = self._size - self.left, self.left - size
        return slice(start, start + size)

    def require_spent(self) -> None:
        if self.left:
            raise InvalidRequest(
                f"Invalid binary data size - Expected: {self._size - self.left} bytes after the JSON; "
                f"Actual: {self._size}"
            )


def _outline(document: dict[str, Any], tail: _Tail, budget: DecodeBudget) -> tuple[RequestSignature[_Input], IsBinary]:
    entries = _objects(document, "inputs")
    declared = [_outline_input(index, entry, tail, budget, len(entries)) for index, entry in enumerate(entries)]
    tail.require_spent()
    shared = SharedTensors([each for each in declared if isinstance(each, SharedInput)])
    parameters = _parameters(document, "the request")
    by_default = json_field(parameters, "binary_data_output", bool, "parameters", False)
    wanted, chosen = [], {}
    for entry in _objects(document, "outputs") if document.get("outputs") is not None else ():
        own, name = _parameters(entry, "an output"), json_field(entry, "name", str, "an output")
        wanted.append(wanted_output(name, own))
        chosen[name] = json_field(own, "binary_data", bool, "parameters", by_default)
        if place := shared_place(own):
            shared.outputs[name] = place
    inputs = [each for each in declared if isinstance(each, _Input)]
    outline = RequestSignature(inputs, wanted, parameters, shared if shared.inputs or shared.outputs else None)
    return outline, (lambda output: chosen.get(output, by_default)) if by_default or chosen else None


def _outline_input(
    index: int, entry: dict[str, Any], tail: _Tail, budget: DecodeBudget, input_count: int
) -> _Input | SharedInput:
    name = json_field(entry, "name", str, "an input")
    where = f"input {short_repr(name)}"
    datatype = json_field(entry, "datatype", str, where)
    shape, parameters = budget.declare(name, datatype, json_shape(name, entry)), _parameters(entry, where)
    size = json_field(parameters, "binary_data_size", int, where) if "binary_data_size" in parameters else None
    if place := shared_place(parameters):
        if size is not None or entry["data"]:
            raise invalid_input(name, "Invalid JSON structure", "it has both shared memory and data")
        budget.declare_shared(name, datatype, shape, place.size)
        return SharedInput(name, datatype, shape, place)
    if entry["data"]:
        if size is not None:
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: both")
        return _Input(name, datatype, shape, index)
    if size is None:
        # OVMS lets a client leave the size out where it follows from the rest.
        size = tail.left if datatype == "BYTES" and input_count == 1 else raw_size(datatype, shape)
        if size is None or (0 not in shape and not tail.left):
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: neither")
    return _Input(name, datatype, shape, tail.take(name, size))


def _objects(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries: list[Any] = json_field(document, key, list, "the request")
    check_tensor_count(len(entries))
    for entry in entries:
        if type(entry) is not dict:
            raise InvalidRequest(f"Invalid JSON structure - Expected: objects in {key!r}; Actual: {short_repr(entry)}")
    return entries


def _parameters(parent: dict[str, Any], where: str) -> Parameters:
    if "parameters" not in parent:
        return _NONE
    parameters: dict[str, Any] = json_field(parent, "parameters", dict, where, _NONE)
    for key, value in parameters.items():
        if value is not None and not isinstance(value, str | int | float):
            raise InvalidRequest(
                f"Invalid parameter {short_repr(key)} - Expected: a string, a number or a boolean; "
                f"Actual: {short_repr(value)}"
            )
    parameters = {key: value for key, value in parameters.items() if value is not None}
    refuse_unsupported(parameters)
    return parameters
