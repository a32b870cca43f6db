"""KServe's inference bodies over REST: JSON, optionally followed by binary tensors."""

import json
from collections.abc import Awaitable
from typing import Any

import orjson

from corkage.api.inference import Codec
from corkage.api.kserve.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.api.transport.http.exchange import HttpExchange
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.descriptions import port_metadata
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors.decoding import DecodeBudget, check_tensor_count, invalid_input, raw_size, tensor_from_raw
from corkage.tensors.json_parsing import parse_inference_request, tensor_from_data
from corkage.tensors.json_values import JSON_BYTES_PER_BYTE, json_data, json_field, json_shape
from corkage.tensors.parameters import Parameters, timeout_in
from corkage.tensors.ports import Ports
from corkage.tensors.shared_memory import SharedInput, SharedTensors
from corkage.tensors.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()


class _Tail:
    """Shares out the bytes after the JSON."""

    def __init__(self, content: memoryview) -> None:
        self.left, self.size = content, len(content)

    def take(self, name: str, size: int) -> memoryview:
        if not 0 <= size <= len(self.left):
            left = f"no {HEADER_LENGTH} header, so none" if self is _NO_TAIL else f"{len(self.left)} left in the body"
            raise invalid_input(name, "Invalid binary data size", f"Expected: {size} bytes; Actual: {left}")
        taken, self.left = self.left[:size], self.left[size:]
        return taken


_NO_TAIL = _Tail(memoryview(b""))


class JsonCodec(Codec):
    """One REST request and its responses. The request says which outputs are to be binary."""

    def __init__(self, exchange: HttpExchange, name: str, version: str, *, is_streaming: bool = False) -> None:
        self._exchange, self.model_name, self.model_version = exchange, name, version
        self._json_length: int | None = None
        self._is_streaming, self._binary_by_default = is_streaming, False
        self._binary_outputs: dict[str, bool] = {}

    def read(self, memory: ByteReservation) -> Awaitable[Body]:
        exchange, admission = self._exchange, self._exchange.admission
        if (given := exchange.headers.get(_HEADER_LENGTH)) is None:
            return exchange.read(admission.json_limit)
        if not given.isdigit() or len(given) > 18:
            actual = short_repr(given.decode("latin-1"))
            raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: a number of bytes; Actual: {actual}")
        self._json_length = int(given)
        return exchange.read(admission.tensor_limit, self._json_length)

    def parse(self, body: Body, budget: DecodeBudget) -> tuple[Any, _Tail]:
        end = len(body) if self._json_length is None else self._json_length
        tail = _NO_TAIL
        if self._json_length is not None:
            if end > len(body):
                detail = f"Expected: at most the body's {len(body)} bytes; Actual: {end}"
                raise InvalidRequest(f"Invalid {HEADER_LENGTH} - {detail}")
            self._exchange.admission.json_limit.check(end)
            tail = _Tail(memoryview(body)[end:])
        if self._json_length == 0:
            return None, tail
        try:
            document = parse_inference_request(body[:end], budget)
        except InvalidRequest:
            if (true_length := _true_json_length(body, has_header=self._json_length is not None)) in (None, end):
                raise
            actual = "no such header" if self._json_length is None else self._json_length
            detail = f"Expected: {true_length}, the JSON's length; Actual: {actual}"
            raise InvalidRequest(f"Invalid {HEADER_LENGTH} - {detail}") from None
        # Without that header, a list is left for a subclass to read.
        if type(document) is not dict and (self._json_length or type(document) is not list):
            detail = f'Expected: {{"inputs": [...]}}; Actual: {short_repr(document)}'
            raise InvalidRequest(f"Invalid JSON structure - {detail}")
        return document, tail

    def timeout_of(self, parsed: tuple[dict[str, Any] | None, _Tail]) -> int:
        parameters = parsed[0].get("parameters") if type(parsed[0]) is dict else None
        return timeout_in(parameters) if type(parameters) is dict else 0

    def decode(self, parsed: tuple[dict[str, Any] | None, _Tail], ports: Ports, budget: DecodeBudget) -> InferRequest:
        (document, tail), request = parsed, InferRequest(self.model_name, [])
        if document is None:
            request.inputs, self._binary_by_default = [_bare_tensor(tail.left, ports, budget)], True
            return request
        if "id" in document:
            request.id = json_field(document, "id", str, "the request", "")
        entries = _objects(document, "inputs")
        for entry in entries:
            decoded = _input(entry, tail, budget, is_only_one=len(entries) == 1)
            if isinstance(decoded, SharedInput):
                request.shared = request.shared or SharedTensors()
                request.shared.inputs.append(decoded)
            else:
                request.inputs.append(decoded)
        if tail.left:
            detail = f"Expected: {tail.size - len(tail.left)} bytes after the JSON; Actual: {tail.size}"
            raise InvalidRequest(f"Invalid binary data size - {detail}")
        if "parameters" in document:
            request.parameters = _parameters(document, "the request")
            self._binary_by_default = _switch(request.parameters, "binary_data_output", default=False)
        if document.get("outputs") is not None:
            self._decode_outputs(_objects(document, "outputs"), request)
        return request

    def _decode_outputs(self, entries: list[dict[str, Any]], request: InferRequest) -> None:
        request.outputs = wanted = []
        for entry in entries:
            own, name = _parameters(entry, "an output"), json_field(entry, "name", str, "an output")
            wanted.append(wanted_output(name, own))
            self._binary_outputs[name] = _switch(own, "binary_data", default=self._binary_by_default)
            if place := shared_place(own):
                request.shared = request.shared or SharedTensors()
                request.shared.outputs[name] = place

    def _is_binary(self, name: str) -> bool:
        return not self._is_streaming and self._binary_outputs.get(name, self._binary_by_default)

    def encoding_bytes(self, response: InferResponse) -> int:
        size = 0
        for tensor in response.outputs:
            size += tensor.nbytes * (1 if self._is_binary(tensor.name) else JSON_BYTES_PER_BYTE)
        return size

    def encode(self, response: InferResponse) -> Pieces:
        """The JSON, and then each binary output."""
        outputs, contents = [], []
        for tensor in response.outputs:
            output: dict[str, Any] = {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype}
            if response.places and (place := response.places.get(tensor.name)):
                output["parameters"] = place.as_parameters()
            elif self._is_binary(tensor.name):
                contents.append(tensor.row_major_bytes())
                output["parameters"] = {"binary_data_size": contents[-1].nbytes}
            else:
                output["data"] = orjson.Fragment(json_data(tensor))
            outputs.append(output)
        document: dict[str, Any] = {"model_name": response.model_name, "model_version": response.model_version}
        if response.id:
            document["id"] = response.id
        if response.parameters:
            document["parameters"] = response.parameters
        document["outputs"] = outputs
        return [orjson.dumps(document), *contents]


def _true_json_length(body: Body, *, has_header: bool) -> int | None:
    """Where the JSON ends, if tensors were meant to follow it."""
    start = str(body[: 2**20], "latin-1")
    try:
        end = json.JSONDecoder().raw_decode(start)[1]
    except (ValueError, RecursionError):
        return None
    return end if has_header or "binary_data_size" in start[:end] else None


def _input(entry: dict[str, Any], tail: _Tail, budget: DecodeBudget, *, is_only_one: bool) -> Tensor | SharedInput:
    name, datatype = json_field(entry, "name", str, "an input"), entry.get("datatype")
    if type(datatype) is not str or not datatype.isascii():
        datatype = json_field(entry, "datatype", str, f"input {short_repr(name)}")
    shape, data, size = budget.declare(name, datatype, json_shape(name, entry)), entry.get("data"), None
    if "parameters" in entry:
        parameters = _parameters(entry, where := f"input {name[:200]!r}")
        size = json_field(parameters, "binary_data_size", int, where) if "binary_data_size" in parameters else None
        if place := shared_place(parameters):
            if size is not None or data is not None:
                raise invalid_input(name, "Invalid JSON structure", "it has both shared memory and data")
            budget.declare_shared(name, datatype, shape, place.size)
            return SharedInput(name, datatype, shape, place)
    if data is not None:
        if size is not None:
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: both")
        return tensor_from_data(name, datatype, shape, data, budget)
    if size is None:
        # OVMS lets a client leave the size out where it follows from the rest.
        size = len(tail.left) if datatype == "BYTES" and is_only_one else raw_size(datatype, shape)
        if size is None or (0 not in shape and not tail.left):
            raise invalid_input(name, "Invalid JSON structure", "Expected: data or binary_data_size; Actual: neither")
    return tensor_from_raw(name, datatype, shape, tail.take(name, size))


def _bare_tensor(content: memoryview, ports: Ports, budget: DecodeBudget) -> Tensor:
    """Triton's form with no JSON at all, where the model's one input says what the bytes are."""
    if len(ports) != 1 or (shape := list(port_metadata(ports[0])["shape"]))[1:].count(-1) > 1:
        raise InvalidRequest(f"Invalid {HEADER_LENGTH} - 0 suits only a model with one input and one free size")
    name, datatype = ports[0].name, ports[0].datatype
    if datatype == "BYTES":
        return Tensor.from_elements(name, [bytes(content)], [1] * len(shape))
    if shape.count(-1) > 1:
        shape[0] = 1
    unit = raw_size(datatype, [abs(size) for size in shape]) or 1
    sizes = [len(content) // unit if size < 0 else size for size in shape]
    return tensor_from_raw(name, datatype, budget.declare(name, datatype, sizes), content)


def _objects(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries: list[Any] = json_field(document, key, list, "the request")
    check_tensor_count(len(entries))
    for entry in entries:
        if type(entry) is not dict:
            raise InvalidRequest(f"Invalid JSON structure - Expected: objects in {key!r}; Actual: {short_repr(entry)}")
    return entries


def _switch(parameters: Parameters, key: str, *, default: bool) -> bool:
    """OVMS heeds only true and false, so a client of its that sends 1 reads JSON. The reply shows which form it has."""
    return value if isinstance(value := parameters.get(key), bool) else default


def _parameters(parent: dict[str, Any], where: str) -> Parameters:
    given: dict[str, Any] = json_field(parent, "parameters", dict, where, {})
    for key, value in given.items():
        if value is not None and not isinstance(value, str | int | float):
            detail = f"Expected: a string, a number or a boolean; Actual: {short_repr(value)}"
            raise InvalidRequest(f"Invalid parameter {short_repr(key)} - {detail}")
    parameters = {key: value for key, value in given.items() if value is not None}
    refuse_unsupported(parameters)
    return parameters
