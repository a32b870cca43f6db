"""Unmodified clients of other projects get the answer that the engine gives in process."""

import asyncio
import inspect
import json
import queue
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
import tritonclient.http.aio

from harness.buckets import Relay
from harness.server import ROOT, Server

FLOWERS = np.float32([[5.1, 3.5, 1.4, 0.2], [6.0, 2.7, 4.2, 1.3], [6.9, 3.1, 5.8, 2.3]])

# kserve and tritonclient define the same protobuf symbols, so they cannot share a process.
KSERVE_CLIENT = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(rest, grpc, flowers):
    def request(binary):
        tensor = InferInput("measurements", list(flowers.shape), "FP32")
        tensor.set_data_from_numpy(flowers, binary_data=binary)
        return InferRequest("iris", [tensor], request_id="1")

    over_rest, over_grpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(grpc)
    assert await over_rest.is_server_ready(rest) and await over_rest.is_model_ready(rest, "iris")
    assert await over_grpc.is_server_live() and await over_grpc.is_model_ready("iris")
    replies = [await over_rest.infer(rest, request(binary), model_name="iris") for binary in (False, True)]
    replies += [await over_grpc.infer(request(binary)) for binary in (False, True)]
    print(json.dumps([reply.outputs[0].as_numpy().tolist() for reply in replies]))

asyncio.run(main(sys.argv[1], sys.argv[2], np.float32(json.loads(sys.argv[3]))))
"""


@pytest.fixture(scope="module")
def iris():
    with Server("--config_path", ROOT / "config.json") as running:
        yield running


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(ROOT / "examples/iris.onnx", providers=["CPUExecutionProvider"])
    return session.run(["probabilities"], {"measurements": FLOWERS})[0]


def flowers(module, **options):
    tensor = module.InferInput("measurements", FLOWERS.shape, "FP32")
    tensor.set_data_from_numpy(FLOWERS, **options)
    return [tensor]


def check(result, expected):
    assert np.array_equal(result.as_numpy("probabilities"), expected)
    assert result.as_numpy("species").astype(str).tolist() == ["setosa", "versicolor", "virginica"]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_http(iris, expected, binary, compression):
    with tritonclient.http.InferenceServerClient(iris.rest_address) as client:
        result = client.infer(
            "iris",
            flowers(tritonclient.http, binary_data=binary),
            outputs=[tritonclient.http.InferRequestedOutput(name, binary) for name in ("species", "probabilities")],
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        check(result, expected)
        check(client.infer("iris", flowers(tritonclient.http), model_version="1"), expected)


@pytest.mark.parametrize("library", [tritonclient.http, tritonclient.http.aio], ids=["gevent", "aiohttp"])
def test_triton_http_gets_gzip_when_it_asks_and_only_then(iris, expected, library):
    async def codings():
        client, seen = library.InferenceServerClient(relay.address), []
        for coding in (None, "gzip"):
            relay.received.clear()
            result = client.infer("iris", flowers(tritonclient.http), response_compression_algorithm=coding)
            check(await result if inspect.isawaitable(result) else result, expected)
            seen.append(b"content-encoding: gzip" in relay.received)
        if closing_down := client.close():
            await closing_down
        return seen

    with closing(Relay(iris.rest_port)) as relay:
        assert asyncio.run(codings()) == [False, True]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_grpc(iris, expected, compression):
    with tritonclient.grpc.InferenceServerClient(iris.grpc_address) as client:
        options = {"compression_algorithm": compression, "priority": 1, "timeout": 10**7}
        check(client.infer("iris", flowers(tritonclient.grpc), **options), expected)


def test_triton_stream(iris, expected):
    results = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(iris.grpc_address) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("iris", flowers(tritonclient.grpc), enable_empty_final_response=True)
        check(results.get(timeout=30), expected)


def test_triton_reads_the_same_config_on_both_protocols(server):
    http = tritonclient.http.InferenceServerClient(server.rest_address)
    grpc = tritonclient.grpc.InferenceServerClient(server.grpc_address)
    for client in (http, grpc):
        assert client.is_server_live() is True
        assert client.is_server_ready() is True
        assert client.is_model_ready("add") is True
    assert grpc.get_server_metadata().name == http.get_server_metadata()["name"] == "corkage"
    assert list(grpc.get_model_metadata("batched").inputs[0].shape) == [-1, 4]
    for name, max_batch_size, dims in (("add", 0, [-1, 4]), ("batched", 8, [4])):
        as_json, message = http.get_model_config(name), grpc.get_model_config(name).config
        assert as_json["max_batch_size"] == message.max_batch_size == max_batch_size
        assert as_json["input"][0]["dims"] == list(message.input[0].dims) == dims
        assert as_json["output"][0]["data_type"] == "TYPE_FP32"
        assert message.output[0].data_type == tritonclient.grpc.model_config_pb2.TYPE_FP32
        assert ("dynamic_batching" in as_json) == message.HasField("dynamic_batching") == bool(max_batch_size)


def test_kserve(iris, expected):
    arguments = [f"http://{iris.rest_address}", iris.grpc_address, str(FLOWERS.tolist())]
    result = subprocess.run([sys.executable, "-c", KSERVE_CLIENT, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert np.array_equal(np.float32(json.loads(result.stdout.splitlines()[-1])), [expected] * 4)


@pytest.mark.parametrize("other", ["tritonclient.grpc", "kserve.protocol.grpc.grpc_predict_v2_pb2"])
def test_our_client_imports_beside_theirs_in_either_order(other):
    for modules in ((other, "corkage_client._grpc.codec"), ("corkage_client._grpc.codec", other)):
        subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)
