"""One inference over each transport, written with Triton's messages and none of the server's own code."""

import json
import struct
from urllib.parse import quote

import grpc
import ml_dtypes
import numpy as np
from tritonclient.grpc import service_pb2

DTYPES = {
    "BOOL": np.bool_,
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "BYTES": object,
}
DATATYPES = {np.dtype(dtype): datatype for datatype, dtype in DTYPES.items()}
CONTENTS = {
    "BOOL": "bool",
    "INT64": "int64",
    "UINT64": "uint64",
    "FP32": "fp32",
    "FP64": "fp64",
    "BYTES": "bytes",
    **{f"{kind.upper()}{bits}": kind for kind in ("int", "uint") for bits in (8, 16, 32)},
}
HEADER_LENGTH = "Inference-Header-Content-Length"
HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 413,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
}


class Refused(Exception):
    """An error reply. A gRPC code is given as its usual HTTP status."""

    def __init__(self, status, text):
        super().__init__(f"{status} {text}")
        self.status, self.text = status, text


class Answer(dict):
    version = None


def strings(*elements):
    return np.array([element.encode() if isinstance(element, str) else element for element in elements], object)


def to_raw(array):
    if array.dtype == object:
        return b"".join(struct.pack("<I", len(element)) + element for element in array.flat)
    return array.tobytes()


def from_raw(raw, datatype, shape):
    if datatype != "BYTES":
        return np.frombuffer(raw, DTYPES[datatype]).reshape(shape)
    elements, position = [], 0
    while position < len(raw):
        (length,) = struct.unpack_from("<I", raw, position)
        elements.append(raw[position + 4 : (position := position + 4 + length)])
    return strings(*elements).reshape(shape)


def head(name, array):
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape)}


def infer_path(model, version=""):
    return f"/v2/models/{quote(model, safe='')}{f'/versions/{version}' if version else ''}/infer"


def post(server, model, document, tail=None, version="", **options):
    """The raw HTTP response."""
    text = json.dumps(document).encode()
    headers = {} if tail is None else {HEADER_LENGTH: str(len(text))}
    return server.http.post(infer_path(model, version), content=text + (tail or b""), headers=headers, **options)


def read_rest(response):
    if response.status_code != 200:
        raise Refused(response.status_code, response.json()["error"])
    position = int(response.headers.get(HEADER_LENGTH, len(response.content)))
    document, answer = json.loads(response.content[:position]), Answer()
    for output in document["outputs"]:
        datatype, shape = output["datatype"], output["shape"]
        if "data" not in output:
            raw = response.content[position : (position := position + output["parameters"]["binary_data_size"])]
            answer[output["name"]] = from_raw(raw, datatype, shape)
        elif datatype == "BYTES":
            answer[output["name"]] = strings(*output["data"]).reshape(shape)
        else:
            answer[output["name"]] = np.array(output["data"], DTYPES[datatype]).reshape(shape)
    answer.version = document["model_version"]
    return answer


def _document(entries, outputs, parameters):
    return {"inputs": entries, "parameters": parameters or {}} | (
        {"outputs": [{"name": name} for name in outputs]} if outputs else {}
    )


def _json_values(array):
    if array.dtype == object:
        return np.array([element.decode() for element in array.flat], object).reshape(array.shape)
    return array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array


def flat_json(server, model, inputs, outputs=(), version="", parameters=None):
    entries = [head(name, array) | {"data": _json_values(array).ravel().tolist()} for name, array in inputs.items()]
    return read_rest(post(server, model, _document(entries, outputs, parameters), version=version))


def nested_json(server, model, inputs, outputs=(), version="", parameters=None):
    entries = [head(name, x) | {"data": np.atleast_1d(_json_values(x)).tolist()} for name, x in inputs.items()]
    return read_rest(post(server, model, _document(entries, outputs, parameters), version=version))


def rest_binary(server, model, inputs, outputs=(), version="", parameters=None):
    raws = {name: to_raw(array) for name, array in inputs.items()}
    entries = [head(name, x) | {"parameters": {"binary_data_size": len(raws[name])}} for name, x in inputs.items()]
    document = _document(entries, outputs, {"binary_data_output": True} | (parameters or {}))
    return read_rest(post(server, model, document, b"".join(raws.values()), version))


def grpc_request(model, inputs, outputs=(), version="", parameters=None, typed=False, **fields):
    request = service_pb2.ModelInferRequest(model_name=model, model_version=str(version), **fields)
    for name, array in inputs.items():
        entry = request.inputs.add(**head(name, array))
        if typed:
            getattr(entry.contents, f"{CONTENTS[entry.datatype]}_contents").extend(array.ravel().tolist())
        else:
            request.raw_input_contents.append(to_raw(array))
    for name in outputs:
        request.outputs.add(name=name)
    for key, value in (parameters or {}).items():
        field = {bool: "bool", int: "int64", str: "string", float: "double"}[type(value)]
        setattr(request.parameters[key], f"{field}_param", value)
    return request


def read_grpc(response):
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    answer = Answer({output.name: from_raw(raw, output.datatype, output.shape) for output, raw in pairs})
    answer.version = response.model_version
    return answer


def call_grpc(server, request):
    try:
        return read_grpc(server.stub.ModelInfer(request, timeout=60))
    except grpc.RpcError as error:
        raise Refused(HTTP_STATUS.get(error.code().name, error.code().name), error.details()) from None


def grpc_raw(server, *arguments, **options):
    return call_grpc(server, grpc_request(*arguments, **options))


def grpc_typed(server, *arguments, **options):
    return call_grpc(server, grpc_request(*arguments, **options, typed=True))


def grpc_stream(server, *arguments, **options):
    requests = iter([grpc_request(*arguments, **options)])
    (reply,) = server.stub.ModelStreamInfer(requests, timeout=60)
    if reply.error_message:
        raise Refused(None, reply.error_message)
    return read_grpc(reply.infer_response)


BOTH_PROTOCOLS = [rest_binary, grpc_raw]
EVERY_TRANSPORT = [flat_json, nested_json, rest_binary, grpc_raw, grpc_typed, grpc_stream]


def refusal(call, /, *arguments, **options):
    try:
        answer = call(*arguments, **options)
    except Refused as refused:
        return refused
    raise AssertionError(f"expected an error, and got {answer}")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert to_raw(actual) == to_raw(expected), f"{actual} != {expected}"
