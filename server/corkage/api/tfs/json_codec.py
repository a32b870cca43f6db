"""The bodies of `:predict`: by rows under `instances`, or by columns under `inputs`."""

import base64
import math
from itertools import takewhile
from typing import Any

import numpy as np
import orjson

from corkage.api.inference import Codec
from corkage.api.tfs.proto_codec import beyond_tensorflow, elements_of
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors.decoding import MAX_RANK, DecodeBudget, check_tensor_count, invalid_input
from corkage.tensors.json_parsing import parse_json
from corkage.tensors.json_values import JSON_BYTES_PER_BYTE, flattened, numbers_json, tensor_from_json
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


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
        inputs = [_tensor(name, values, ports.find(name), budget) for name, values in given.items()]
        return InferRequest(self.model_name, inputs, signature_name=str(parsed.get("signature_name") or ""))

    def encoding_bytes(self, response: InferResponse) -> int:
        # Even a tensor with no values has a pair of brackets for each of its rows.
        rows = sum(math.prod(takewhile(bool, tensor.shape)) for tensor in response.outputs if not tensor.nbytes)
        return JSON_BYTES_PER_BYTE * (super().encoding_bytes(response) + rows)

    def encode(self, response: InferResponse) -> Pieces:
        return [_response(response.outputs, self._by_rows)]


def _is_named(value: object) -> bool:
    return type(value) is dict and not (value.keys() == {"b64"} and type(value["b64"]) is str)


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


def _tensor(name: str, nested: Any, port: Port | None, budget: DecodeBudget) -> Tensor:
    sizes: list[int] = []
    first = nested
    while type(first) is list and len(sizes) <= MAX_RANK:
        sizes.append(len(first))
        first = first[0] if first else None
    values, kinds = flattened(name, tuple(sizes), nested if sizes else [nested])
    if kinds & {str, dict} or (port and port.datatype == "BYTES"):
        if port and port.datatype != "BYTES" and sizes[1:] == [1]:
            # Each image or string is in a row of its own.
            sizes.pop()
        shape = budget.declare(name, "BYTES", sizes)
        return Tensor.from_elements(name, [_element(name, value) for value in values], shape)
    # Only Python code that declares no inputs leaves the type open.
    guess = "BOOL" if bool in kinds else "INT64" if kinds == {int} else "FP32"
    datatype = port.datatype if port and port.datatype in NUMPY_TYPES else guess
    return tensor_from_json(name, datatype, budget.declare(name, datatype, sizes), values)


def _element(name: str, value: Any) -> bytes:
    try:
        if type(value) is str:
            return value.encode()
        if type(value) is dict and not _is_named(value):
            # TensorFlow Serving takes either alphabet, with or without padding and line breaks.
            letters = "".join(value["b64"].split()).rstrip("=")
            return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        pass
    detail = f'Expected: a string, or {{"b64": ...}} with valid base64; Actual: {short_repr(value)}'
    raise invalid_input(name, "Invalid input value", detail)


def _response(outputs: list[Tensor], by_rows: bool) -> bytes:
    arrays = {tensor.name: _array(tensor) for tensor in outputs}
    content: Any
    if len(arrays) == 1:
        content = _json(*arrays.values())
    elif not by_rows:
        content = {name: _json(array) for name, array in arrays.items()}
    elif len(counts := {array.shape[:1] for array in arrays.values()}) > 1 or () in counts:
        actual = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in arrays.items())
        raise InvalidRequest(f'The outputs do not have the same number of rows - {actual}; send "inputs" instead')
    else:
        rows = zip(*arrays.values(), strict=True)
        content = [{name: _json(part) for name, part in zip(arrays, row, strict=True)} for row in rows]
    return orjson.dumps({"predictions" if by_rows else "outputs": content})


def _array(tensor: Tensor) -> Array:
    if tensor.datatype in NUMPY_TYPES:
        return tensor.array
    if tensor.datatype != "BYTES":
        raise beyond_tensorflow(tensor)
    texts = [_text(element, always_encoded=tensor.name.endswith("_bytes")) for element in elements_of(tensor)]
    return np.array(texts, object).reshape(tensor.shape)


def _text(element: bytes, *, always_encoded: bool) -> str | dict[str, str]:
    try:
        if not always_encoded:
            return element.decode()
    except UnicodeDecodeError:
        pass
    return {"b64": base64.b64encode(element).decode()}


def _json(values: Any) -> Any:
    if isinstance(values, str | dict):
        return values
    return values.tolist() if values.dtype == object else orjson.Fragment(numbers_json(values))
