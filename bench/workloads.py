"""The requests on which servers are compared, how to send one, and how to start a server that answers them."""

import json
import urllib.request

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from harness.calls import grpc_request, head, infer_path
from lab import MODELS
from launching import Launched, launcher_and_switches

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


def url_for(server, model, protocol):
    return "http://" + (server.grpc_address + INFER if protocol == "grpc" else server.rest_address + infer_path(model))


def call(server, model, protocol):
    """Returns the first output and the size of the reply."""
    body = body_for(model, protocol)
    if protocol == "json":
        request = urllib.request.Request(url_for(server, model, protocol), body, {"Content-Type": "application/json"})
        reply = urllib.request.urlopen(request, timeout=30).read()
        return np.ravel(json.loads(reply)["outputs"][0]["data"]), len(reply)
    with grpc.insecure_channel(server.grpc_address) as channel:
        reply = channel.unary_unary(INFER)(body, timeout=30)
    message = service_pb2.ModelInferResponse.FromString(reply)
    raw = message.raw_output_contents
    return np.frombuffer(raw[0], "f") if raw else np.array(message.outputs[0].contents.fp32_contents), len(reply)


def serving(spec, models):
    """A launcher's server, once each of the models answers."""

    def is_ready(server):
        try:
            return all(call(server, model, "grpc") for model in models)
        except grpc.RpcError:
            return False

    launcher, switches = launcher_and_switches(spec, models)
    return Launched(["setsid", launcher, MODELS], is_ready, switches)
