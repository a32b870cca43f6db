"""The body of KServe's answer: JSON, optionally followed by binary tensors."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import orjson

from corkage.servables.interface import InferResponse
from corkage.tensors.json_values import json_data
from corkage.tensors.tensor import signature_of


class Encoded(NamedTuple):
    json: bytes
    # None, as opposed to empty, if no output is binary.
    tensors: list[memoryview] | None


def encode_response(response: InferResponse, is_binary: Callable[[str], bool] | None) -> Encoded:
    outputs, tensors = [], []
    for tensor in response.outputs:
        labels = signature_of(tensor)
        if response.places and (place := response.places.get(labels[0])):
            content = b'"parameters":' + orjson.dumps(place.as_parameters())
        elif is_binary and is_binary(labels[0]):
            tensors.append(tensor.row_major_bytes())
            content = b'"parameters":{"binary_data_size":%d}' % tensors[-1].nbytes
        else:
            content = b'"data":' + json_data(tensor)
        outputs.append(b"%b,%b}" % (_output_start(*labels), content))
    start = _start(response.model_name, response.model_version)
    if response.id:
        start += b',"id":' + orjson.dumps(response.id)
    if response.parameters:
        start += b',"parameters":' + orjson.dumps(response.parameters)
    return Encoded(b'%b,"outputs":[%b]}' % (start, b",".join(outputs)), tensors or None)


# Each of these gives an object without its closing brace.


@lru_cache(maxsize=512)
def _start(model: str, version: str) -> bytes:
    return orjson.dumps({"model_name": model, "model_version": version})[:-1]


@lru_cache(maxsize=512)
def _output_start(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    return orjson.dumps({"name": name, "shape": shape, "datatype": datatype})[:-1]
