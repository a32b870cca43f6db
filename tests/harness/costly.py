"""Small or ordinary-looking inputs that could cost a server far more than their size. Each gives what came of it."""

import gzip
import io
import json
import queue
from contextlib import contextmanager
from functools import cache

import grpc
import numpy as np
from PIL import Image

from harness import models
from harness.calls import HEADER_LENGTH, grpc_request, head, infer_path, to_raw
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import Connection, Server, wait_until, write_config

MEGABYTE = 2**20
LIMIT = 32 * MEGABYTE
ERROR_CODE = "corkage-error-code"
KSERVE = "/inference.GRPCInferenceService"


def costly_server(folder, *flags):
    weights = {"table": np.full((4000, 64), 0.01, "f"), "zero": [0]}
    sliced = [("Slice", "table zero x", "rows"), ("Transpose", "rows", "turned"), ("MatMul", "rows turned", "square")]
    sliced += [("MatMul", "square rows", "product"), ("ReduceMax", "product", "y", {"keepdims": 0})]
    config = {
        "same": {"base_path": models.identity(folder / "same.onnx")},
        "bytes": {"base_path": models.identity(folder / "bytes.onnx", "UINT8", [None])},
        "pixels": {"base_path": models.identity(folder / "pixels.onnx", "FP32", [1, 8, 8, 3])},
        "sliced": {
            "base_path": models.save_onnx(
                folder / "s.onnx", sliced, {"x": ("INT64", [1])}, {"y": ("FP32", [])}, weights
            )
        },
    }
    handler(folder / "echo.py", "return [Tensor('y', np.asarray(inputs[0]))]")
    split = {"demultiply_count": -1}
    nested = pipeline("nested", node("a", "echo.py", options=split, x="request.x"), options=split, y="a.y")
    path = write_config(folder / "config.json", config, pipeline_config_list=[nested])
    limits = ["--max_request_bytes", LIMIT, "--max_bytes_in_flight", LIMIT, "--metrics_enable"]
    return Server("--config_path", path, *limits, *flags)


def over_rest(server, path, body, headers=None):
    response = server.http.post(path, content=body, headers=headers)
    return response.headers.get(ERROR_CODE, "answered")


def over_grpc(server, method, message, **options):
    try:
        server.channel.unary_unary(method)(message, timeout=60, **options)
    except grpc.RpcError as error:
        return dict(error.trailing_metadata())[ERROR_CODE]
    return "answered"


def _binary(server, model, entry, raw, **document):
    text = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(raw)}}], **document}).encode()
    return over_rest(server, infer_path(model), text + raw, {HEADER_LENGTH: str(len(text))})


_BEST_CLASS = [{"name": "y", "parameters": {"classification": 1}}]


def classes_of_empty_rows(server):
    return _binary(
        server, "same", {"name": "x", "datatype": "FP32", "shape": [LIMIT // 4, 0]}, b"", outputs=_BEST_CLASS
    )


def classes_of_ten_million_scores(server):
    scores = np.random.default_rng(0).integers(0, 255, 10**7, np.uint8)
    return _binary(server, "bytes", head("x", scores), scores.tobytes(), outputs=_BEST_CLASS)


def compressed_health_watches(server):
    message = b"\x0a\x80\x80\x80\x0a" + b"s" * 20 * MEGABYTE
    watch = server.channel.unary_stream("/grpc.health.v1.Health/Watch")
    calls = [watch(message, timeout=60, compression=grpc.Compression.Gzip) for _ in range(15)]
    (code,) = {dict(call.trailing_metadata())[ERROR_CODE] for call in calls}
    return code


def long_datatypes(server):
    bodies = (
        b'{"inputs":[{"name":"x","shape":[1],"data":[1],"datatype":"%d%b"}]}' % (n, b"F" * 10**7) for n in range(40)
    )
    (code,) = {over_rest(server, infer_path("same"), body) for body in bodies}
    return code


def empty_inputs_as_json(server):
    return over_rest(server, infer_path("same"), b'{"inputs":[%b{}]}' % (b"{}," * 7_000_000))


def empty_inputs_as_compressed_json(server):
    body = gzip.compress(b'{"inputs":[%b0]}' % (b"0," * 10**7))
    return over_rest(server, infer_path("same"), body, {"content-encoding": "gzip"})


def empty_instances(server):
    return over_rest(server, "/v1/models/same:predict", b'{"instances":[%b[]]}' % (b"[]," * 7_000_000))


def empty_inputs_over_grpc(server):
    return over_grpc(server, f"{KSERVE}/ModelInfer", b"\x0a\x04same" + b"\x2a\x00" * 10**7)


def empty_inputs_to_predict(server):
    return over_grpc(server, "/tensorflow.serving.PredictionService/Predict", b"\x12\x00" * 10**7)


def many_numbers_as_json(server):
    body = b'{"inputs":[{"name":"x","datatype":"UINT8","shape":[%d],"data":[%b1]}],' % (10**7, b"0," * (10**7 - 1))
    return over_rest(server, infer_path("bytes"), body + b'"parameters":{"binary_data_output":true}}')


@contextmanager
def unread_stream(server, request, count):
    """Sends up to `count` requests on a connection of its own, and reads no reply."""
    ending, connection = queue.Queue(), Connection(server, [("grpc.http2.bdp_probe", 0)])

    def requests():
        yield from [request] * count
        ending.get()

    call = connection.channel.stream_stream(f"{KSERVE}/ModelStreamInfer")(requests(), timeout=60)
    try:
        yield
    finally:
        ending.put(None)
        call.cancel()
        connection.channel.close()


def a_stream_that_is_not_read(server):
    request = grpc_request("bytes", {"x": np.zeros(8 * MEGABYTE, np.uint8)}).SerializeToString()
    with unread_stream(server, request, 80):
        wait_until(lambda: server.metric("corkage_bytes_in_flight") >= 8 * MEGABYTE)
        # Other clients are served meanwhile, which also gives the stream time to take whatever it can.
        answers = {_binary(server, "bytes", head("x", np.zeros(1, np.uint8)), b"\0") for _ in range(300)}
        held = server.metric("corkage_bytes_in_flight")
    return "counted" if answers == {"answered"} and 8 * MEGABYTE <= held <= LIMIT else (answers, held)


@cache
def _one_bit_png():
    Image.new("1", (5600, 5600)).save(file := io.BytesIO(), "PNG")
    return np.array([file.getvalue()], object)


def a_huge_png_of_few_bytes(server):
    return _binary(server, "pixels", head("x", _one_bit_png()), to_raw(_one_bit_png()))


def nested_demultiplexers(server):
    return _binary(server, "nested", {"name": "x", "datatype": "UINT8", "shape": [5000, 5000, 1, 0]}, b"")


def a_value_that_decides_the_work(server):
    (code,) = {_binary(server, "sliced", head("x", x := np.array([n])), x.tobytes()) for n in [1] * 20 + [4000]}
    return code


def fifty_thousand_keys(server):
    document = {f"k{index}": 0 for index in range(50_000)} | {
        "inputs": [head("x", np.zeros((1, 1), "f")) | {"data": [1]}]
    }
    return over_rest(server, infer_path("same"), json.dumps(document, separators=(",", ":")))


def a_large_streamed_message(server):
    request = grpc_request("same", {"x": np.zeros((1, 2_000_000), "f")}, typed=True)
    (reply,) = server.stub.ModelStreamInfer(iter([request]), timeout=60)
    return reply.error_message or "answered"


# Each input has here what should come of it, and whether it is below 1 MB on the wire.
COSTLY = {
    classes_of_empty_rows: ("invalid_request", True),
    classes_of_ten_million_scores: ("answered", False),
    compressed_health_watches: ("too_large", True),
    long_datatypes: ("invalid_request", False),
    empty_inputs_as_json: ("too_large", False),
    empty_inputs_as_compressed_json: ("too_large", True),
    empty_instances: ("too_large", False),
    empty_inputs_over_grpc: ("too_large", False),
    empty_inputs_to_predict: ("too_large", False),
    many_numbers_as_json: ("answered", False),
    a_stream_that_is_not_read: ("counted", False),
    a_huge_png_of_few_bytes: ("too_large", True),
    nested_demultiplexers: ("too_large", True),
    a_value_that_decides_the_work: ("answered", True),
    fifty_thousand_keys: ("answered", True),
    a_large_streamed_message: ("answered", False),
}
