"""The bodies of `:predict`: by rows under `instances`, or by columns under `inputs`."""

from collections.abc import Awaitable, Hashable, Sequence
from typing import Any

from corkage.api.inference import Codec
from corkage.api.json_replies import GAP, filled, in_lists
from corkage.api.nested_json import (
    array_of_output,
    entries_json,
    is_base64,
    members_json,
    nested_bytes,
    outline,
    tensor_from_nested,
)
from corkage.api.tfs.signatures import API
from corkage.api.transport.http.exchange import JSON, HttpExchange
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import DecodeBudget, check_tensor_count
from corkage.tensors.json_arrays import NumberArray
from corkage.tensors.json_parsing import parse_inference_request
from corkage.tensors.json_values import joined_from_json
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor


class PredictJsonCodec(Codec):
    labels = CallLabels(API, "REST", "Predict")
    exchange: HttpExchange

    def __init__(self, exchange: HttpExchange, name: str, version: str) -> None:
        self.exchange, self.model_name, self.model_version = exchange, name, version

    def read(self) -> Awaitable[Body]:
        return self.exchange.read(self.exchange.admission.json_limit)

    def parse(self, body: Body, budget: DecodeBudget) -> Any:
        return parse_inference_request(body, budget)

    def signature(self, parsed: Any) -> Hashable:
        return _signature_name(parsed), outline(parsed)

    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest:
        if type(parsed) is not dict or ("instances" in parsed) == ("inputs" in parsed):
            actual = f"the keys {short_repr(list(parsed))}" if type(parsed) is dict else short_repr(parsed)
            raise InvalidRequest(f'Invalid JSON structure - Expected: either "instances" or "inputs"; Actual: {actual}')
        self._by_rows = "instances" in parsed
        if not _is_named(given := self._columns(parsed)):
            if len(meant := ports.required or list(ports)) != 1:
                detail = f"Expected: values by name for the inputs, which are {ports}"
                raise InvalidRequest(f"Invalid JSON structure - {detail}")
            given = {meant[0].name: given}
        check_tensor_count(len(given))
        inputs = [tensor_from_nested(name, values, ports.find(name), budget) for name, values in given.items()]
        return InferRequest(self.model_name, inputs, signature_name=_signature_name(parsed))

    def _columns(self, parsed: Any) -> Any:
        return _as_columns(parsed["instances"]) if self._by_rows else parsed["inputs"]

    def join(self, own: list[Tensor], members: list[Any], ports: Ports) -> list[Tensor]:
        given = list(map(self._columns, members))
        if not _is_named(given[0]):
            return [joined_from_json(own[0], given)]
        return [joined_from_json(tensor, [columns[tensor.name] for columns in given]) for tensor in own]

    def encoding_bytes(self, response: InferResponse) -> int:
        return nested_bytes(response.outputs)

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        document = {"predictions" if self._by_rows else "outputs": GAP}
        return [[text] for text in filled(document, [_contents(response.outputs, self._by_rows, len(ids))], len(ids))]

    def send(self, reply: Pieces) -> None:
        self.exchange.respond_soon(200, [JSON], reply)


def _signature_name(parsed: Any) -> str:
    return str(parsed.get("signature_name") or "")


def _is_named(value: object) -> bool:
    return type(value) is dict and not is_base64(value)


def _as_columns(instances: Any) -> Any:
    if isinstance(instances, NumberArray):
        return instances
    if type(instances) is not list or not instances:
        raise InvalidRequest(
            f'Invalid JSON structure - Expected: a list of "instances"; Actual: {short_repr(instances)}'
        )
    if not _is_named(first := instances[0]):
        return instances
    for index, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != first.keys():
            raise InvalidRequest(
                f"Invalid JSON structure - Expected: {short_repr(list(first))} in every instance; "
                f"instance {index} differs"
            )
    return {name: [instance[name] for instance in instances] for name in first}


def _contents(outputs: list[Tensor], by_rows: bool, members: int) -> list[bytes]:
    """The JSON of each member's outputs."""
    arrays = {tensor.name: array_of_output(tensor) for tensor in outputs}
    if len(arrays) == 1 or not by_rows:
        columns = [members_json(each, members, always_encoded=_is_encoded(name)) for name, each in arrays.items()]
        return columns[0] if len(arrays) == 1 else filled(dict.fromkeys(arrays, GAP), columns, members)
    if len(counts := {array.shape[:1] for array in arrays.values()}) > 1 or () in counts:
        actual = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in arrays.items())
        raise InvalidRequest(f'The outputs do not have the same number of rows - {actual}; send "inputs" instead')
    columns = [entries_json(each, always_encoded=_is_encoded(name)) for name, each in arrays.items()]
    return in_lists(filled(dict.fromkeys(arrays, GAP), columns, 0), members)


def _is_encoded(name: str) -> bool:
    return name.endswith("_bytes")
