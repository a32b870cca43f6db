"""KServe's inference bodies over REST: JSON, optionally followed by binary tensors."""

import json
import marshal
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from typing import Any

from corkage.api.inference import Codec
from corkage.api.json_replies import GAP, filled_with_ids
from corkage.api.kserve.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.api.transport.http.compression import reply_coding, respond_compressed
from corkage.api.transport.http.exchange import JSON, HttpExchange, HttpResponse
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.scheduling.members import bytes_of_each, shape_of_each
from corkage.servables.descriptions import port_metadata
from corkage.servables.interface import InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import (
    DecodeBudget,
    check_tensor_count,
    invalid_input,
    joined_from_raw,
    raw_size,
    tensor_from_raw,
)
from corkage.tensors.json_arrays import NumberArray
from corkage.tensors.json_parsing import parse_inference_request, tensor_from_data
from corkage.tensors.json_values import JSON_BYTES_PER_BYTE, joined_from_json, json_data, json_field, json_shape
from corkage.tensors.parameters import Parameters, timeout_in
from corkage.tensors.ports import Ports
from corkage.tensors.shared_memory import SharedInput, SharedTensors
from corkage.tensors.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_BINARY = (b"content-type", b"application/octet-stream")

# This is the document, and the bytes that follow it if the request has the header that says where they begin.
_Parsed = tuple[Any, memoryview | None]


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

    labels = CallLabels("KServe", "REST", "ModelInfer")
    exchange: HttpExchange
    reply_headers: Sequence[tuple[bytes, bytes]] = ()
    _binary_by_default = False
    _binary_outputs: Mapping[str, bool] = {}

    def __init__(self, exchange: HttpExchange, name: str, version: str) -> None:
        self.exchange, self.model_name, self.model_version = exchange, name, version

    def read(self) -> Awaitable[Body]:
        exchange, admission = self.exchange, self.exchange.admission
        if (given := exchange.headers.get(_HEADER_LENGTH)) is None:
            return exchange.read(admission.json_limit)
        return exchange.read(admission.tensor_limit, _json_length(given))

    def parse(self, body: Body, budget: DecodeBudget) -> _Parsed:
        end, tail = len(body), None
        if (given := self.exchange.headers.get(_HEADER_LENGTH)) is not None:
            if (end := _json_length(given)) > len(body):
                detail = f"Expected: at most the body's {len(body)} bytes; Actual: {end}"
                raise InvalidRequest(f"Invalid {HEADER_LENGTH} - {detail}")
            self.exchange.admission.json_limit.check(end)
            tail = memoryview(body)[end:]
            if not end:
                return None, tail
        try:
            document = parse_inference_request(body[:end], budget)
        except InvalidRequest:
            if (true_length := _true_json_length(body, has_header=given is not None)) in (None, end):
                raise
            detail = f"Expected: {true_length}, the JSON's length; Actual: {'no such header' if given is None else end}"
            raise InvalidRequest(f"Invalid {HEADER_LENGTH} - {detail}") from None
        # Without that header, a list is left for a subclass to read.
        if type(document) is not dict and (given or type(document) not in (list, NumberArray)):
            detail = f'Expected: {{"inputs": [...]}}; Actual: {short_repr(document)}'
            raise InvalidRequest(f"Invalid JSON structure - {detail}")
        return document, tail

    def timeout_of(self, parsed: _Parsed) -> int:
        parameters = parsed[0].get("parameters") if type(parsed[0]) is dict else None
        return timeout_in(parameters) if type(parameters) is dict else 0

    def signature(self, parsed: _Parsed) -> Hashable:
        document, tail = parsed
        if "shared_memory_region" in (entries := document["inputs"])[0].get("parameters", ()):
            return None
        rest = {**document, "inputs": [{**entry, "data": entry.get("data") is None} for entry in entries]}
        if "id" in rest:
            self.request_id = json_field(rest, "id", str, "the request", "")
            del rest["id"]
        # Unlike `==`, marshal tells 1 from 1.0 and from true. Its second version gives equal values equal bytes.
        return marshal.dumps(rest, 2), tail and len(tail)

    def decode(self, parsed: _Parsed, ports: Ports, budget: DecodeBudget) -> InferRequest:
        document, request = parsed[0], InferRequest(self.model_name, [])
        tail = _NO_TAIL if parsed[1] is None else _Tail(parsed[1])
        if document is None:
            request.inputs, self._binary_by_default = [_bare_tensor(tail.left, ports, budget)], True
            return request
        if "id" in document:
            self.request_id = json_field(document, "id", str, "the request", "")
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
        self._binary_outputs = is_binary = {}
        for entry in entries:
            own, name = _parameters(entry, "an output"), json_field(entry, "name", str, "an output")
            wanted.append(wanted_output(name, own))
            is_binary[name] = _switch(own, "binary_data", default=self._binary_by_default)
            if place := shared_place(own):
                request.shared = request.shared or SharedTensors()
                request.shared.outputs[name] = place

    def join(self, own: list[Tensor], members: list[Any], ports: Ports) -> list[Tensor]:
        joined, end = [], 0
        for index, (tensor, entry) in enumerate(zip(own, members[0][0]["inputs"], strict=True)):
            if entry.get("data") is None:
                start, end = end, end + tensor.nbytes
                joined.append(joined_from_raw(tensor, [tail[start:end] for _, tail in members]))
            else:
                joined.append(joined_from_json(tensor, [document["inputs"][index]["data"] for document, _ in members]))
        return joined

    def _is_binary(self, name: str) -> bool:
        return not self.is_streaming and self._binary_outputs.get(name, self._binary_by_default)

    def encoding_bytes(self, response: InferResponse) -> int:
        size = 0
        for tensor in response.outputs:
            size += tensor.nbytes * (1 if self._is_binary(tensor.name) else JSON_BYTES_PER_BYTE)
        return size

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        """Each reply is the JSON, and then each binary output."""
        outputs, columns, contents, members = [], [], [], len(ids)
        for tensor in response.outputs:
            shape = shape_of_each(tensor, members)
            output: dict[str, Any] = {"name": tensor.name, "shape": shape, "datatype": tensor.datatype}
            if response.places and (place := response.places.get(tensor.name)):
                output["parameters"] = place.as_parameters()
            elif self._is_binary(tensor.name):
                contents.append(bytes_of_each(tensor, members))
                output["parameters"] = {"binary_data_size": GAP}
                columns.append([b"%d" % each.nbytes for each in contents[-1]])
            else:
                output["data"] = GAP
                columns.append(json_data(tensor, members))
            outputs.append(output)
        document: dict[str, Any] = {"model_name": response.model_name, "model_version": response.model_version}
        if response.parameters:
            document["parameters"] = response.parameters
        document["outputs"] = outputs
        return list(map(list, zip(filled_with_ids(document, columns, ids), *contents, strict=True)))

    def send(self, reply: Pieces) -> None:
        exchange = self.exchange
        headers = [JSON] if len(reply) == 1 else [_BINARY, (_HEADER_LENGTH, b"%d" % len(reply[0]))]
        headers += self.reply_headers
        if b"accept-encoding" in exchange.headers and (coding := reply_coding(exchange.headers, reply)):
            exchange.memory.add(sum(map(len, reply)))
            exchange.run(respond_compressed, HttpResponse(200, headers, reply), coding)
        else:
            exchange.respond_soon(200, headers, reply)


def _json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18:
        actual = short_repr(header.decode("latin-1"))
        raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: a number of bytes; Actual: {actual}")
    return int(header)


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
