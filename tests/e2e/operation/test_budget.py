"""One budget covers whatever a client makes the server hold, on every route and on both gRPC transports."""

import gzip
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import models
from harness.calls import HEADER_LENGTH, grpc_request, head
from harness.costly import COSTLY, ERROR_CODE, KSERVE, MEGABYTE, costly_server, over_grpc, over_rest
from harness.handlers import graph, handler, python_node
from harness.searches import tries
from harness.server import Connection, Server, wait_until, write_config
from harness.tfs import predict_request

BUDGET = 2**18
PREDICT = "/tensorflow.serving.PredictionService/Predict"


@pytest.fixture(scope="module", params=["h2", pytest.param("grpcio", marks=pytest.mark.slow)])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def server(transport, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    hold = "meet('held', 'go')\nreturn [Tensor('y', np.zeros(1))]"
    handler(folder / "graph/hold.py", hold)
    config = {
        "same": {"base_path": models.identity(folder / "same.onnx", "INT64", [None])},
        "held": {"base_path": handler(folder / "held/h.py", hold)},
        "graph": {"base_path": graph(folder / "graph", "x", "y", python_node("hold", "x", "y"))},
        "large": {"base_path": handler(folder / "large/h.py", f"return [Tensor('y', np.ones({2 * MEGABYTE}) / 3)]")},
    }
    flags = ["--grpc_transport", transport, "--max_bytes_in_flight", BUDGET, "--metrics_enable", "--workers", 1]
    with Server("--config_path", write_config(folder / "config.json", config), *flags) as running:
        running.folder = folder
        yield running


def as_json(model, x, ending="infer"):
    return f"/v2/models/{model}/{ending}", json.dumps({"inputs": [head("x", x) | {"data": x.tolist()}]}).encode(), {}


def as_binary(model, x):
    text = json.dumps({"inputs": [head("x", x)], "parameters": {"binary_data_output": True}}).encode()
    return f"/v2/models/{model}/infer", text + x.tobytes(), {HEADER_LENGTH: str(len(text))}


def as_gzip(model, x):
    path, body, headers = as_binary(model, x)
    return path, gzip.compress(body), headers | {"content-encoding": "gzip"}


def as_message(method, make, typed=False, compression=None):
    return lambda model, x: (method, make(model, {"x": x}, typed=typed).SerializeToString(), compression)


# Each gives a path, the bytes to send, and HTTP headers or else a gRPC compression.
ROUTES = {
    "json": as_json,
    "binary": as_binary,
    "gzip": as_gzip,
    "events": lambda model, x: as_json(model, x, "infer_stream"),
    "predict": lambda model, x: (f"/v1/models/{model}:predict", json.dumps({"inputs": {"x": x.tolist()}}).encode(), {}),
    "grpc raw": as_message(f"{KSERVE}/ModelInfer", grpc_request),
    "grpc typed": as_message(f"{KSERVE}/ModelInfer", grpc_request, typed=True),
    "grpc gzip": as_message(f"{KSERVE}/ModelInfer", grpc_request, compression=grpc.Compression.Gzip),
    "grpc stream": as_message(f"{KSERVE}/ModelStreamInfer", grpc_request),
    "grpc predict": as_message(PREDICT, predict_request),
}
routes = st.sampled_from(list(ROUTES))


@contextmanager
def unread(server, path, body, options):
    """Sends a request, reads nothing, and leaves when the block ends."""
    if isinstance(options, dict):
        with socket.create_connection(("127.0.0.1", server.rest_port), 30) as connection:
            lines = "".join(f"{name}: {value}\r\n" for name, value in options.items())
            connection.sendall(
                f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n{lines}\r\n".encode() + body
            )
            yield
    else:
        with closing(Connection(server, [("grpc.http2.bdp_probe", 0)]).channel) as channel:
            call = channel.stream_stream(path)(iter([body]), timeout=60, compression=options)
            yield
            call.cancel()


def outcome(server, path, body, options):
    if isinstance(options, dict):
        return over_rest(server, path, body, options)
    if not path.endswith("StreamInfer"):
        return over_grpc(server, path, body, compression=options)
    try:
        (reply,) = server.channel.stream_stream(path)(iter([body]), timeout=60)
    except grpc.RpcError as error:
        return dict(error.trailing_metadata())[ERROR_CODE]
    return "too_many_bytes" if b"too_many_bytes" in reply else "answered"


def held(server):
    return server.metric("corkage_bytes_in_flight")


@settings(max_examples=tries(40))
@given(routes, routes, st.sampled_from(["held", "graph"]), st.integers(1, BUDGET // 10), st.booleans())
def test_a_request_counts_against_others_until_it_is_answered_or_its_client_leaves(
    server, first, second, model, count, leaves
):
    x, folder = np.arange(count), server.folder / model
    too_much = ROUTES[second]("same", np.arange((BUDGET - x.nbytes) // 8 + 1))
    with ExitStack() as stack:
        stack.enter_context(unread(server, *ROUTES[first](model, x)))
        try:
            wait_until((folder / "held").exists)
            assert held(server) >= x.nbytes
            assert outcome(server, *too_much) == "too_many_bytes"
            if leaves:
                stack.close()
                wait_until(lambda: held(server) == 0)
        finally:
            (folder / "go").touch()
        wait_until(lambda: held(server) == 0)
    # The handler has let go once it has answered another request.
    assert outcome(server, *as_binary(model, x)) == "answered"
    for name in ("held", "go"):
        (folder / name).unlink()
    wait_until(lambda: held(server) == 0)
    assert outcome(server, *too_much) == "answered"
    wait_until(lambda: held(server) == 0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_counts_until_it_has_been_sent(server, route):
    with unread(server, *ROUTES[route]("large", np.arange(1))):
        wait_until(lambda: held(server) >= 16 * MEGABYTE)
        assert outcome(server, *as_binary("same", np.arange(1))) == "too_many_bytes"
    wait_until(lambda: held(server) == 0)


def test_every_call_that_carries_no_tensors_takes_only_a_small_message(server):
    paths = server.get("/openapi.json")["paths"]
    with_bodies = [path for path, verbs in paths.items() if "requestBody" in verbs.get("post", {})]
    carries_data = re.compile(
        "infer|invocations|:predict|embeddings|completions|responses|audio/.*|images/.*|rerank|tokenize"
    )
    controls = [path.format(name="m") for path in with_bodies if not carries_data.search(path)]
    database = ProtoReflectionDescriptorDatabase(server.channel)
    files = [database.FindFileContainingSymbol(name) for name in database.get_services()]
    methods = {f"/{file.package}.{each.name}/{m.name}" for file in files for each in file.service for m in each.method}
    methods -= {f"{KSERVE}/ModelInfer", f"{KSERVE}/ModelStreamInfer", PREDICT}
    outcomes = {path: over_rest(server, path, b" " * 10**5) for path in controls}
    outcomes |= {path: over_grpc(server, path, b"\x0a\xa0\x8d\x06" + b"a" * 10**5) for path in methods}
    assert len(outcomes) > 20
    assert outcomes == dict.fromkeys(outcomes, "too_large")
    wait_until(lambda: held(server) == 0)


def test_a_refusal_within_a_graph_does_not_say_that_nothing_ran(tmp_path):
    handler(tmp_path / "hold.py", "meet('held', 'go')\nreturn [Tensor('y', np.zeros(1))]")
    flags = ["--model_path", graph(tmp_path, "x", "y", python_node("hold", "x", "y")), "--max_queue_size", 1]
    with Server("--model_name", "g", *flags, "--workers", 1) as server, ThreadPoolExecutor() as pool:
        calls = [pool.submit(outcome, server, *as_binary("g", np.arange(1))) for _ in range(3)]
        wait_until(lambda: any(call.done() for call in calls))
        (tmp_path / "go").touch()
        assert sorted(call.result() for call in calls) == ["answered", "answered", "overloaded"]


@pytest.fixture(scope="module")
def limited(transport, tmp_path_factory):
    with costly_server(tmp_path_factory.mktemp("costly"), "--grpc_transport", transport, "--workers", 1) as running:
        yield running


@pytest.mark.parametrize("send", COSTLY, ids=lambda send: send.__name__)
def test_a_costly_input_is_answered_or_refused_and_then_holds_nothing(limited, send):
    assert send(limited) == COSTLY[send][0]
    wait_until(lambda: held(limited) == 0)
