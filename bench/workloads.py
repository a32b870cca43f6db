"""The requests on which servers are compared, and how to send one of them."""

import json
import urllib.request

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from harness.calls import grpc_request, head, infer_path

INFER = "/inference.GRPCInferenceService/ModelInfer"
# Each has its model, its protocol, and its number of clients.
WORKLOADS = {
    "tiny-json-1": ("tiny", "json", 1),
    "tiny-json": ("tiny", "json", 32),
    "tiny-grpc-1": ("tiny", "grpc", 1),
    "tiny-grpc": ("tiny", "grpc", 32),
    "mlp-json": ("mlp", "json", 32),
    "mlp-grpc": ("mlp", "grpc", 32),
    "minilm-json": ("minilm", "json", 16),
    "minilm-grpc-1": ("minilm", "grpc", 1),
    "minilm-grpc": ("minilm", "grpc", 16),
    "resnet-json": ("resnet50", "json", 4),
    "resnet-grpc": ("resnet50", "grpc", 4),
}


def inputs_for(model):
    random = np.random.default_rng(0)
    if model == "minilm":
        ones = np.ones((1, 16), np.int64)
        return {"input_ids": random.integers(1000, 2000, (1, 16)), "attention_mask": ones, "token_type_ids": 0 * ones}
    name, shape = {"tiny": ("x", (1, 10)), "mlp": ("x", (1, 256)), "resnet50": ("image", (1, 3, 224, 224))}[model]
    return {name: random.random(shape, dtype="f")}


def body_for(model, protocol):
    inputs = inputs_for(model)
    if protocol == "grpc":
        return grpc_request(model, inputs).SerializeToString()
    return json.dumps({"inputs": [head(name, x) | {"data": x.ravel().tolist()} for name, x in inputs.items()]}).encode()


def url_for(ports, model, protocol):
    return f"http://127.0.0.1:{ports[protocol]}" + (INFER if protocol == "grpc" else infer_path(model))


def call(ports, model, protocol):
    """Returns the first output and the size of the reply."""
    body = body_for(model, protocol)
    if protocol == "json":
        request = urllib.request.Request(url_for(ports, model, protocol), body, {"Content-Type": "application/json"})
        reply = urllib.request.urlopen(request, timeout=30).read()
        return np.ravel(json.loads(reply)["outputs"][0]["data"]), len(reply)
    with grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}") as channel:
        reply = channel.unary_unary(INFER)(body, timeout=30)
    message = service_pb2.ModelInferResponse.FromString(reply)
    raw = message.raw_output_contents
    return np.frombuffer(raw[0], "f") if raw else np.array(message.outputs[0].contents.fp32_contents), len(reply)
