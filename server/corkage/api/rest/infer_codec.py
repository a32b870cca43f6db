"""The bodies of a KServe inference call: JSON, optionally followed by binary tensors."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from corkage.api.compression import Body
from corkage.api.rest.json_parsing import parse_request
from corkage.api.rest.json_values import json_data, tensor_from_json
from corkage.errors import InvalidRequest, brief
from corkage.servables.interface import InferRequest, InferResponse, Parameters
from corkage.servables.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.servables.shared_memory import SharedInput, SharedTensors
from corkage.tensors.decoding import Allowance, check_tensor_count, invalid_input, raw_size, tensor_from_raw
from corkage.tensors.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
_JSON_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false", int: "a whole number"}
_NONE: dict[str, Any] = {}


class Decoded(NamedTuple):
    request: InferRequest
    # Tells for an output's name whether it is wanted as binary data. None if none is.
    is_binary: Callable[[str], bool] | None


class Encoded(NamedTuple):
    json: bytes
    # None, as opposed to empty, if no output is binary.
    tensors: list[memoryview] | None


def decode_request(name: str, version: str, body: Body, json_length: int | None, max_bytes: int) -> Decoded:
    tail = _Tail(body, json_length)
    document = tail.parse_json()
    if type(document) is not dict:
        raise InvalidRequest(f'Invalid JSON structure - Expected: {{"inputs": [...]}}; Actual: {brief(document)}')
    allowance = Allowance(max_bytes)
    entries = _objects(document, "inputs")
    inputs, shared = list[Tensor](), SharedTensors()
    for entry in entries:
        decoded = _decode_input(entry, tail, allowance, len(entries))
        if isinstance(decoded, SharedInput):
            shared.inputs.append(decoded)
        else:
            inputs.append(decoded)
    tail.require_spent()

    parameters = _parameters(document, "the request")
    request = InferRequest(name, version, inputs, (), parameters, _field(document, "id", str, "the request", ""))
    by_default = bool(parameters) and _field(parameters, "binary_data_output", bool, "parameters", False)
    chosen: dict[str, bool] = {}
    if document.get("outputs") is not None:
        request.outputs = wanted = []
        for entry in _objects(document, "outputs"):
            own = _parameters(entry, "an output")
            wanted.append(wanted_output(_field(entry, "name", str, "an output"), own))
            chosen[wanted[-1].name] = _field(own, "binary_data", bool, "parameters", by_default)
            if place := shared_place(own):
                shared.outputs[wanted[-1].name] = place
    request.shared = shared if shared.inputs or shared.outputs else None
    return Decoded(request, (lambda output: chosen.get(output, by_default)) if by_default or chosen else None)


def decode_bare_tensor(name: str, version: str, body: Body, ports: list[dict[str, Any]], max_bytes: int) -> Decoded:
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
        declared = Allowance(max_bytes).declare(input_name, datatype, sizes)
        tensor = tensor_from_raw(input_name, datatype, declared, memoryview(body))
    return Decoded(InferRequest(name, version, [tensor]), lambda _: True)


def encode_response(response: InferResponse, is_binary: Callable[[str], bool] | None) -> Encoded:
    outputs, tensors = [], []
    for tensor in response.outputs:
        output: dict[str, Any] = {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype}
        if response.places and (place := response.places.get(tensor.name)):
            output["parameters"] = place.as_parameters()
        elif is_binary and is_binary(tensor.name):
            tensors.append(tensor.row_major_bytes())
            output["parameters"] = {"binary_data_size": tensors[-1].nbytes}
        else:
            output["data"] = json_data(tensor)
        outputs.append(output)
    document: dict[str, Any] = {"model_name": response.model_name, "model_version": response.model_version}
    if response.id:
        document["id"] = response.id
    if response.parameters:
        document["parameters"] = response.parameters
    document["outputs"] = outputs
    return Encoded(orjson.dumps(document), tensors or None)


class _Tail:
    """The binary tensors after the JSON."""

    __slots__ = ("_body", "_json_length", "_position")

    def __init__(self, body: Body, json_length: int | None) -> None:
        if json_length is not None and json_length > len(body):
            raise InvalidRequest(
                f"Invalid {HEADER_LENGTH} - Expected: at most the body's {len(body)} bytes; Actual: {json_length}"
            )
        self._body, self._json_length = body, json_length
        self._position = len(body) if json_length is None else json_length

    @property
    def left(self) -> int:
        return len(self._body) - self._position

    def parse_json(self) -> Any:
        try:
            return parse_request(bytes(self._body[: self._position]))
        except InvalidRequest:
            if (true_length := self._true_json_length()) is None:
                raise
        actual = "no such header" if self._json_length is None else self._json_length
        raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: {true_length}, the JSON's length; Actual: {actual}")

    def _true_json_length(self) -> int | None:
        """Where the JSON ends, if the header was meant to say so and does not."""
        start = str(self._body[: 2**20], "latin-1")
        try:
            end = json.JSONDecoder().raw_decode(start)[1]
        except (ValueError, RecursionError):
            return None
        has_tail = self._json_length is not None or "binary_data_size" in start[:end]
        return end if has_tail and end != self._position else None

    def take(self, name: str, size: int) -> memoryview:
        if not 0 <= size <= self.left:
            actual = f"{self.left} left in the body" if self._json_length else f"no {HEADER_LENGTH} header, so none"
            raise invalid_input(name, "Invalid binary data size", f"Expected: {size} bytes; Actual: {actual}")
        self._position += size
        return memoryview(self._body)[self._position - size : self._position]

    def require_spent(self) -> None:
        if self.left:
            used = self._position - (self._json_length or 0)
            raise InvalidRequest(
                f"Invalid binary data size - Expected: {used} bytes after the JSON; Actual: {used + self.left}"
            )


def _decode_input(entry: dict[str, Any], tail: _Tail, allowance: Allowance, input_count: int) -> Tensor | SharedInput:
    name, datatype, sizes = entry.get("name"), entry.get("datatype"), entry.get("shape")
    if type(name) is not str or type(datatype) is not str:
        name = _field(entry, "name", str, "an input")
        datatype = _field(entry, "datatype", str, f"input {brief(name)}")
    if type(sizes) is not list or not all(type(size) is int for size in sizes):
        raise invalid_input(name, "Invalid input shape", f"Expected: an array of whole numbers; Actual: {brief(sizes)}")
    shape = allowance.declare(name, datatype, sizes)

    size = None
    if "parameters" in entry:
        where = f"input {brief(name)}"
        if "binary_data_size" in (parameters := _parameters(entry, where)):
            size = _field(parameters, "binary_data_size", int, where)
        if place := shared_place(parameters):
            if size is not None or entry.get("data") is not None:
                raise invalid_input(name, "Invalid JSON structure", "it has both shared memory and data")
            allowance.declare_shared(name, datatype, shape, place.size)
            return SharedInput(name, datatype, shape, place)
    if entry.get("data") is not None:
        if size is not None:
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: both")
        return tensor_from_json(name, datatype, shape, entry["data"])
    if size is None:
        # OVMS lets a client leave the size out where it follows from the rest.
        size = tail.left if datatype == "BYTES" and input_count == 1 else raw_size(datatype, shape)
        if size is None or (0 not in shape and not tail.left):
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: neither")
    return tensor_from_raw(name, datatype, shape, tail.take(name, size))


def _field(parent: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    value = parent.get(key)
    if type(value) is kind:
        if isinstance(value, str) and not value.isascii() and any("\ud800" <= letter <= "\udfff" for letter in value):
            raise InvalidRequest(f"Invalid JSON structure - {key!r} of {where} is not valid Unicode")
        return value
    if value is None and default is not None:
        return default
    actual = brief(value) if key in parent else "no such key"
    raise InvalidRequest(
        f"Invalid JSON structure - Expected: {key!r} of {where} as {_JSON_NAMES[kind]}; Actual: {actual}"
    )


def _objects(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries: list[Any] = _field(document, key, list, "the request")
    check_tensor_count(len(entries))
    for entry in entries:
        if type(entry) is not dict:
            raise InvalidRequest(f"Invalid JSON structure - Expected: objects in {key!r}; Actual: {brief(entry)}")
    return entries


def _parameters(parent: dict[str, Any], where: str) -> Parameters:
    if "parameters" not in parent:
        return _NONE
    parameters: dict[str, Any] = _field(parent, "parameters", dict, where, _NONE)
    for key, value in parameters.items():
        if value is not None and not isinstance(value, str | int | float):
            raise InvalidRequest(
                f"Invalid parameter {brief(key)} - Expected: a string, a number or a boolean; Actual: {brief(value)}"
            )
    parameters = {key: value for key, value in parameters.items() if value is not None}
    refuse_unsupported(parameters)
    return parameters
