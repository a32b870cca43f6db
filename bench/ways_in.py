"""Requests a second through every way in, as a share of KServe's JSON: bench/run ways_in [--only WAY,...] [CHECKOUT...]

The model adds one to rows of ten numbers. Each answer is checked, and h2load then repeats its request. Other checkouts
take turns with this one.
"""

import argparse
import json
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tritonclient.grpc import service_pb2

import h2load
from harness import models
from harness.calls import HEADER_LENGTH, grpc_request, head, infer_path, read_grpc, read_rest
from harness.handlers import graph, handler, model_node
from harness.pipelines import node, pipeline
from harness.server import Server, write_config
from launching import code_from
from turns import medians
from workloads import INFER

KEY, PAGE = "a-key-for-the-benchmark", "https://page.example"
JSON = {"content-type": "application/json"}
DECLARED = "declared_inputs = {'x': ('FP32', [-1, 10])}\ndeclared_outputs = {'y': ('FP32', [-1, 10])}"
TAGS = 'tag_to_input_tensor_names { key: "X" value: "x" } tag_to_output_tensor_names { key: "Y" value: "y" }'
# Each size has its rows, its clients, and the side of its image.
SIZES = {"small": (1, 32, 32), "large": (5000, 4, 1000)}


class Way(NamedTuple):
    path: str
    body: bytes
    # It takes the reply, and raises if that is wrong.
    check: Callable
    headers: dict = JSON
    server: str = "plain"


def ways(x, side, region):
    y, dumps = x + 1, lambda document: json.dumps(document).encode()
    entry, infer = head("x", x), infer_path("tiny")
    kserve = dumps({"inputs": [entry | {"data": x.ravel().tolist()}]})
    binary = dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
    places = [
        {"shared_memory_region": "r", "shared_memory_byte_size": x.nbytes, "shared_memory_offset": offset}
        for offset in (0, x.nbytes)
    ]
    shared = dumps({"inputs": [entry | {"parameters": places[0]}], "outputs": [{"name": "y", "parameters": places[1]}]})
    region.buf[: x.nbytes] = x.tobytes()
    grey = cv2.imencode(".jpg", np.random.default_rng(0).integers(90, 111, (side, side, 3), np.uint8))[1].tobytes()

    def gives(read, expected=y, atol=1e-6):
        return lambda reply: np.testing.assert_allclose(np.ravel(read(reply)), expected.ravel(), atol=atol)

    tensor = gives(lambda reply: read_rest(reply)["y"])
    message = gives(lambda reply: read_grpc(service_pb2.ModelInferResponse.FromString(reply))["y"])
    event = gives(lambda reply: json.loads(reply.text.split("\n")[0][6:])["outputs"][0]["data"])
    rows = gives(lambda reply: [list(row.values()) for row in reply.json()["rows"]])
    best = gives(
        lambda reply: [[each["index"] for each in row] for row in reply.json()["classes"]], (-y).argsort()[:, :3]
    )
    grpc = {"content-type": "application/grpc"}
    return {
        "KServe JSON": Way(infer, kserve, tensor),
        "No batching": Way(infer_path("alone"), kserve, tensor),
        "A query string": Way(f"{infer}?client=7", kserve, tensor),
        "Plain JSON": Way(infer, dumps({"x": x.tolist()}), gives(lambda reply: reply.json()["outputs"]["y"])),
        "Records": Way(infer, dumps([{"x": row} for row in x.tolist()]), rows),
        "top_k": Way(f"{infer}?top_k=3", kserve, best),
        "TensorFlow Serving": Way(
            "/v1/models/tiny:predict",
            dumps({"instances": x.tolist()}),
            gives(lambda reply: reply.json()["predictions"]),
        ),
        "Binary tensors": Way(infer, binary + x.tobytes(), tensor, {HEADER_LENGTH: str(len(binary))}),
        "Shared memory": Way(infer, shared, gives(lambda _: np.frombuffer(bytes(region.buf), "f", x.size, x.nbytes))),
        "Server-sent events": Way(f"{infer}_stream", kserve, event),
        "A pipeline": Way(infer_path("step"), kserve, tensor),
        "A graph": Way(infer_path("graph"), kserve, tensor),
        "A handler": Way(infer_path("handler"), kserve, tensor),
        "A JPEG file": Way(
            infer_path("mean"),
            grey,
            gives(lambda reply: reply.json()["outputs"]["y"], np.full(3, 100), 3),
            {"content-type": "image/jpeg"},
        ),
        "A key, the access log and CORS": Way(
            infer, kserve, tensor, JSON | {"authorization": f"Bearer {KEY}", "origin": PAGE}, "guarded"
        ),
        "The same, with 1% traced": Way(
            infer, kserve, tensor, JSON | {"authorization": f"Bearer {KEY}", "origin": PAGE}, "sampled"
        ),
        "The same, with all traced": Way(
            infer, kserve, tensor, JSON | {"authorization": f"Bearer {KEY}", "origin": PAGE}, "traced"
        ),
        "gRPC": Way(INFER, grpc_request("tiny", {"x": x}).SerializeToString(), message, grpc),
        "gRPC, typed contents": Way(
            INFER, grpc_request("tiny", {"x": x}, typed=True).SerializeToString(), message, grpc
        ),
        "gRPC on grpcio": Way(INFER, grpc_request("tiny", {"x": x}).SerializeToString(), message, grpc, "grpcio"),
    }


def write_models(folder):
    tiny, batching = (
        models.adder(folder / "tiny.onnx", shape=[None, 10]),
        {"dynamic_batching": {"max_batch_size": 8192}},
    )
    image = {"x": ("FP32", [None, 3, 32, 32])}, {"y": ("FP32", [None, 3, 1, 1])}
    config = {
        "tiny": {"base_path": tiny, **batching},
        "alone": {"base_path": tiny},
        "graph": {"base_path": graph(folder / "graph", "x", "y", model_node("a", "tiny", "X:x", "Y:y", TAGS))},
        "handler": {
            "base_path": handler(folder / "h/h.py", "return [Tensor('y', np.asarray(inputs[0]) + 1)]", DECLARED),
            **batching,
        },
        "mean": {
            "base_path": models.save_onnx(folder / "mean.onnx", [("GlobalAveragePool", "x", "y")], *image),
            **batching,
        },
    }
    step = pipeline("step", node("a", "tiny", x="request.x"), y="a.y")
    return write_config(folder / "config.json", config, pipeline_config_list=[step])


class Collector(BaseHTTPRequestHandler):
    """Takes spans and drops them."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def server_kinds(collector):
    guarded, key = ["--access_log", "--allowed_origins", PAGE], {"CORKAGE_API_KEY": KEY}
    traced = key | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "no_proxy": "*"}
    return {
        "plain": (["--allow_shared_memory"], {}),
        "grpcio": (["--grpc_transport=grpcio"], {}),
        "guarded": (guarded, key),
        "sampled": (
            guarded,
            traced | {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"},
        ),
        "traced": (guarded, traced),
    }


def checked_rate(server, way, clients, seconds):
    if way.path == INFER:
        way.check(reply := server.channel.unary_unary(INFER)(way.body, timeout=60))
    else:
        way.check(response := server.http.post(way.path, content=way.body, headers=way.headers))
        reply = response.content
    url = f"http://{server.grpc_address if way.path == INFER else server.rest_address}{way.path}"
    return h2load.rate_of(url, way.headers, way.body, clients, seconds, len(reply))


def main(arguments):
    h2load.require()
    with ExitStack() as stack:
        config = write_models(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        collector = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Collector))
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        region, servers = SharedMemory(create=True, size=2**20), {}
        stack.callback(region.unlink)

        def server(kind, checkout):
            if (kind, checkout) not in servers:
                flags, env = server_kinds(collector)[kind]
                running = Server("--config_path", config, "--metrics_enable", *flags, env=env | code_from(checkout))
                servers[kind, checkout] = stack.enter_context(running)
                if kind == "plain":
                    registration = {"key": f"/{region.name}", "offset": 0, "byte_size": region.size}
                    running.http.post("/v2/systemsharedmemory/region/r/register", json=registration).raise_for_status()
            return servers[kind, checkout]

        checkouts = [Path(__file__).parents[1], *arguments.checkouts]
        for size in arguments.sizes.split(","):
            rows, clients, side = SIZES[size]
            chosen = ways(np.random.default_rng(0).random((rows, 10), "f"), side, region)
            measures = {
                (name, checkout): partial(checked_rate, server(way.server, checkout), way, clients, arguments.seconds)
                for name, way in chosen.items()
                if name == "KServe JSON" or any(word in name for word in arguments.only.split(","))
                for checkout in checkouts
            }
            rates = medians(measures, arguments.rounds)
            for name in dict.fromkeys(name for name, _ in rates):
                cells = (
                    f"{rates[name, each]:,.0f} ({rates[name, each] / rates['KServe JSON', each]:.2f}) |"
                    for each in checkouts
                )
                print(f"| {name}, {size} |", *cells, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*")
    parser.add_argument("--only", default="", help="words, of which a way's name has to hold one")
    parser.add_argument("--sizes", default=",".join(SIZES))
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args())
