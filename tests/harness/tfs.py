"""One inference over each of TensorFlow Serving's transports, with ovmsclient's messages and none of the server's."""

import base64
import json
from urllib.parse import quote

import grpc
import numpy as np
from ovmsclient.tfs_compat.protos.tensorflow.core.framework import types_pb2
from ovmsclient.tfs_compat.protos.tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from harness.calls import DATATYPES, DTYPES, HTTP_STATUS, Refused, strings

SPELT = {"FP16": "HALF", "BF16": "BFLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING"}
NUMBERS = {datatype: types_pb2.DataType.Value(f"DT_{SPELT.get(datatype, datatype)}") for datatype in DTYPES}
FIELDS = {"FP16": "half", "BF16": "half", "FP32": "float", "FP64": "double", "BYTES": "string"}
FIELDS |= {datatype: datatype.lower() for datatype in ("BOOL", "INT64", "UINT32", "UINT64")}


def predict_request(model, inputs, typed=False):
    request = predict_pb2.PredictRequest(model_spec={"name": model})
    for name, array in inputs.items():
        proto, datatype = request.inputs[name], DATATYPES[array.dtype]
        proto.dtype = NUMBERS[datatype]
        for size in array.shape:
            proto.tensor_shape.dim.add(size=size)
        if typed or datatype == "BYTES":
            field = FIELDS.get(datatype, "int")
            getattr(proto, f"{field}_val").extend(
                (array.view(np.uint16) if field == "half" else array).ravel().tolist()
            )
        else:
            proto.tensor_content = array.tobytes()
    return request


def call_predict(server, request):
    try:
        reply = prediction_service_pb2_grpc.PredictionServiceStub(server.channel).Predict(request, timeout=60)
    except grpc.RpcError as error:
        raise Refused(HTTP_STATUS.get(error.code().name, error.code().name), error.details()) from None

    def array(proto):
        datatype = next(name for name, number in NUMBERS.items() if number == proto.dtype)
        flat = (
            strings(*proto.string_val) if datatype == "BYTES" else np.frombuffer(proto.tensor_content, DTYPES[datatype])
        )
        return flat.reshape([dimension.size for dimension in proto.tensor_shape.dim])

    return {name: array(proto) for name, proto in reply.outputs.items()}


def tfs_content(server, model, inputs):
    return call_predict(server, predict_request(model, inputs))


def tfs_typed(server, model, inputs):
    return call_predict(server, predict_request(model, inputs, typed=True))


def post_predict(server, model, document):
    response = server.http.post(f"/v1/models/{quote(model, safe='')}:predict", content=json.dumps(document))
    if response.status_code != 200:
        raise Refused(response.status_code, response.json()["error"])
    return response.json()


def _nested(array):
    if array.dtype == object:
        encoded = [{"b64": base64.b64encode(element).decode()} for element in array.flat]
        return np.array(encoded, object).reshape(array.shape).tolist()
    return (array.astype("f") if DATATYPES[array.dtype] == "BF16" else array).tolist()


def _like(nested, sent):
    """JSON names no type, so these suit only a model that gives as `y` the type that it takes."""
    if sent.dtype != object:
        return {"y": np.array(nested, sent.dtype)}
    texts = np.array(nested, object)
    elements = [base64.b64decode(text["b64"]) if isinstance(text, dict) else text for text in texts.flat]
    return {"y": strings(*elements).reshape(texts.shape)}


def tfs_rows(server, model, inputs):
    ((name, array),) = inputs.items()
    return _like(
        post_predict(server, model, {"instances": [{name: row} for row in _nested(array)]})["predictions"], array
    )


def tfs_columns(server, model, inputs):
    ((name, array),) = inputs.items()
    return _like(post_predict(server, model, {"inputs": {name: _nested(array)}})["outputs"], array)


TFS_TRANSPORTS = [tfs_content, tfs_typed, tfs_rows, tfs_columns]
