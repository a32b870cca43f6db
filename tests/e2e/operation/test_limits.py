"""Bytes held in flight, and clients that stall."""

import gzip
import json
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS, HEADER_LENGTH, grpc_raw, grpc_request, head, refusal, rest_binary
from harness.handlers import handler
from harness.server import Server, wait_until, write_config

MEGABYTE = 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def server(folder):
    config = {
        "same": {"base_path": models.identity(folder / "same.onnx", "UINT8", [None])},
        "held": {"base_path": handler(folder / "h.py", "meet('held', 'go')\nreturn []")},
    }
    flags = ["--max_bytes_in_flight", 3 * MEGABYTE, "--client_timeout_seconds", 1.5, "--metrics_enable"]
    with Server("--config_path", write_config(folder / "config.json", config), *flags) as running:
        yield running


def zeros(size):
    return {"x": np.zeros(size, np.uint8)}


def binary_request(size):
    """The head of an HTTP request, to be followed by `size` bytes."""
    entry = head("x", zeros(size)["x"])
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
    headers = f"host: localhost\r\ncontent-length: {len(text) + size}\r\n{HEADER_LENGTH}: {len(text)}"
    return f"POST /v2/models/same/infer HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.rest_port), 30)


def test_past_the_cap_requests_are_refused_until_others_end(server, folder):
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(call, server, "held", zeros(MEGABYTE)) for call in BOTH_PROTOCOLS]
        wait_until(lambda: server.metric("ovms_current_requests", name="held") == 2)
        for call in BOTH_PROTOCOLS:
            refused = refusal(call, server, "same", zeros(2 * MEGABYTE))
            assert refused.status == 503
            assert "--max_bytes_in_flight" in refused.text
            assert call(server, "same", zeros(10))
        squeezed = gzip.compress(b" " * 2 * MEGABYTE)
        response = server.http.post("/v2/models/same/infer", content=squeezed, headers={"content-encoding": "gzip"})
        assert response.status_code == 503
        (folder / "go").touch()
    assert [call.result() for call in held] == [{}, {}]
    assert server.metric("corkage_requests_refused_total", reason="bytes_in_flight") == 3
    assert server.metric("corkage_bytes_in_flight") == 0


def test_near_the_cap_grpcio_refuses_a_call_without_waiting_for_its_message(tmp_path):
    flags = ["--model_path", handler(tmp_path / "h.py", "meet('held', 'go')\nreturn []"), "--grpc_transport", "grpcio"]
    with Server("--model_name", "m", "--max_bytes_in_flight", MEGABYTE, *flags) as server:
        held = server.stub.ModelInfer.future(grpc_request("m", zeros(MEGABYTE - 1000)))
        wait_until((tmp_path / "held").exists)
        infer, unsent = server.channel.stream_unary("/inference.GRPCInferenceService/ModelInfer"), queue.Queue()
        assert "--max_bytes_in_flight" in infer.future(iter(unsent.get, None), timeout=20).details()
        unsent.put(None)
        (tmp_path / "go").touch()
        assert held.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_a_request_that_is_alone_may_pass_the_cap(server, call):
    assert call(server, "same", zeros(8 * MEGABYTE))["y"].size == 8 * MEGABYTE


@pytest.mark.parametrize("sent", [b"POST /v2/mod", binary_request(2 * MEGABYTE) + bytes(1000)], ids=["head", "body"])
def test_a_stalled_sender_blocks_nobody_and_gets_408(server, sent):
    with connect(server) as connection:
        connection.sendall(sent)
        assert rest_binary(server, "same", zeros(2 * MEGABYTE))
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 408 ")
    assert b"--client_timeout_seconds" in reply
    wait_until(lambda: server.metric("corkage_bytes_in_flight") == 0)


@pytest.mark.parametrize(("piece", "status"), [(1, b"408"), (2**16, b"200")], ids=["trickle", "steady"])
def test_only_real_progress_earns_more_time(server, piece, status):
    with connect(server) as connection:
        connection.sendall(binary_request(10 * piece))
        connection.settimeout(0.25)
        for _ in range(10):
            # The wait for an early reply sets the pace.
            with suppress(TimeoutError):
                connection.recv(1, socket.MSG_PEEK)
                break
            connection.sendall(bytes(piece))
        connection.settimeout(30)
        assert connection.recv(12).endswith(status)


@pytest.mark.parametrize("size", [1000, 602_112, 2_000_000])
def test_a_waiting_request_of_any_size_is_dropped_when_its_client_leaves(server, folder, size):
    for name in ("held", "go"):
        (folder / name).unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(grpc_raw, server, "held", zeros(1))
        wait_until((folder / "held").exists)
        try:
            with connect(server) as connection:
                connection.sendall(binary_request(size).replace(b"/same/", b"/held/") + bytes(size))
                wait_until(lambda: server.metric("corkage_queue_depth", name="held") == 1)
            wait_until(lambda: server.metric("corkage_queue_depth", name="held") == 0)
        finally:
            (folder / "go").touch()
    assert running.result() == {}


def test_a_client_that_does_not_take_its_reply_is_cut_off(server):
    before = server.metric("process_open_fds")
    with connect(server) as connection:
        connection.sendall(binary_request(64 * MEGABYTE) + bytes(64 * MEGABYTE))
        assert connection.recv(12).endswith(b"200")
        wait_until(lambda: server.metric("process_open_fds") <= before)


def test_a_grpc_call_whose_message_never_comes(server):
    never = queue.Queue()
    with pytest.raises(grpc.RpcError) as failure:
        server.channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(iter(never.get, None), timeout=60)
    never.put(None)
    assert failure.value.code().name == "DEADLINE_EXCEEDED"
    assert "too slowly" in failure.value.details()
    assert grpc_raw(server, "same", zeros(1))
