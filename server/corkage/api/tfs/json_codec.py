"""The bodies of `:predict`: by rows under `instances`, or by columns under `inputs`."""

from typing import Any

import orjson

from corkage.api.inference import Codec
from corkage.api.nested_json import array_of_output, is_base64, nested_bytes, nested_json, tensor_from_nested
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors.decoding import DecodeBudget, check_tensor_count
from corkage.tensors.json_parsing import parse_json
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor


class PredictJsonCodec(Codec):
    def parse(self, body: Body, budget: DecodeBudget) -> Any:
        return parse_json(body, budget)

    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest:
        if type(parsed) is not dict or ("instances" in parsed) == ("inputs" in parsed):
            actual = f"the keys {short_repr(list(parsed))}" if type(parsed) is dict else short_repr(parsed)
            raise InvalidRequest(f'Invalid JSON structure - Expected: either "instances" or "inputs"; Actual: {actual}')
        self._by_rows = "instances" in parsed
        given = _as_columns(parsed["instances"]) if self._by_rows else parsed["inputs"]
        if not _is_named(given):
            if len(meant := ports.required or list(ports)) != 1:
                detail = f"Expected: values by name for the inputs, which are {ports}"
                raise InvalidRequest(f"Invalid JSON structure - {detail}")
            given = {meant[0].name: given}
        check_tensor_count(len(given))
        inputs = [tensor_from_nested(name, values, ports.find(name), budget) for name, values in given.items()]
        return InferRequest(self.model_name, inputs, signature_name=str(parsed.get("signature_name") or ""))

    def encoding_bytes(self, response: InferResponse) -> int:
        return nested_bytes(response.outputs)

    def encode(self, response: InferResponse) -> Pieces:
        return [_response(response.outputs, self._by_rows)]


def _is_named(value: object) -> bool:
    return type(value) is dict and not is_base64(value)


def _as_columns(instances: Any) -> Any:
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


def _response(outputs: list[Tensor], by_rows: bool) -> bytes:
    arrays = {tensor.name: array_of_output(tensor) for tensor in outputs}
    content: Any
    if len(arrays) == 1:
        content = _json(*arrays, *arrays.values())
    elif not by_rows:
        content = {name: _json(name, array) for name, array in arrays.items()}
    elif len(counts := {array.shape[:1] for array in arrays.values()}) > 1 or () in counts:
        actual = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in arrays.items())
        raise InvalidRequest(f'The outputs do not have the same number of rows - {actual}; send "inputs" instead')
    else:
        rows = zip(*arrays.values(), strict=True)
        content = [{name: _json(name, part) for name, part in zip(arrays, row, strict=True)} for row in rows]
    return orjson.dumps({"predictions" if by_rows else "outputs": content})


def _json(name: str, values: Any) -> Any:
    return nested_json(values, always_encoded=name.endswith("_bytes"))
