"""Batching, overload and departures in a real server."""

import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import models
from harness.calls import BOTH_PROTOCOLS, Refused, flat_json, grpc_raw, grpc_request, refusal, rest_binary
from harness.handlers import handler
from harness.server import Server, wait_until, write_config

FOREVER = {"turns": np.array(2**60)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("load")


@pytest.fixture(scope="module")
def server(folder):
    batching = {"max_batch_size": 6, "max_queue_delay_microseconds": 50_000_000}
    reporter, dense = models.batch_reporter(folder / "rows.onnx"), models.ir_dense(folder / "dense.xml")
    port = ("FP32", [None, None])
    squash = models.save_onnx(folder / "squash.onnx", [("Transpose", "x", "y")], {"x": port}, {"y": port})
    # The answers of these depend on the batch, which verification would forbid.
    unchecked = {"dynamic_batching": batching, "verify": "off"}
    config = {
        "openvino": {"base_path": reporter, "backend": "openvino"} | unchecked,
        "onnxruntime": {"base_path": reporter, "backend": "onnxruntime"} | unchecked,
        "dense": {"base_path": dense, "plugin_config": {"NUM_STREAMS": 2}, "dynamic_batching": {}},
        "fixed": {"base_path": dense, "batch_size": 1, "dynamic_batching": {}},
        "transposing": {"base_path": squash} | unchecked,
        "spinner": {"base_path": models.spinner(folder / "spinner.onnx"), "nireq": 1, "max_queue_size": 1},
        "picky": {
            "base_path": models.save_onnx(
                folder / "picky.onnx", [("Reshape", "x shape", "y")], {"x": port}, {"y": port}, {"shape": [3, 5]}
            )
        },
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running
        # The spinner never finishes, and a graceful stop would wait for it.
        running.process.kill()


@pytest.mark.parametrize("model", ["openvino", "onnxruntime"])
def test_each_caller_in_a_batch_gets_only_its_own_rows(server, model):
    xs = [np.full((rows, 2), rows, "f") for rows in (1, 2, 3)]
    with ThreadPoolExecutor() as pool:
        one = pool.submit(flat_json, server, model, {"x": xs[0]}, ["rows"])
        two = pool.submit(grpc_raw, server, model, {"x": xs[1]}, ["y"])
        assert refusal(grpc_raw, server, model, {"x": np.ones(2, "f")}).status == 400
        three = rest_binary(server, model, {"x": xs[2]})
    assert {name: y.tolist() for name, y in one.result().items()} == {"rows": [[6, 6]]}
    assert {name: y.tolist() for name, y in two.result().items()} == {"y": xs[1].tolist()}
    assert (three["y"].tolist(), three["rows"].tolist()) == (xs[2].tolist(), [[6, 6]] * 3)


def test_a_batch_whose_rows_do_not_come_back_is_run_request_by_request(server):
    x = np.arange(6, dtype="f").reshape(3, 2)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda each: grpc_raw(server, "transposing", {"x": each})["y"], [x, -x]))
    assert [y.tolist() for y in answers] == [x.T.tolist(), (-x).T.tolist()]


def test_concurrent_answers_are_never_mixed_up(server):
    def check(seed):
        x = np.random.default_rng(seed).random((1 + seed % 3, 64), "f")
        np.testing.assert_allclose(
            BOTH_PROTOCOLS[seed % 2](server, "dense", {"x": x})["y"], models.dense_answer(x), atol=2e-2
        )

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, range(600)))


def test_batching_a_fixed_batch_is_refused_with_the_fix(server):
    assert '"batch_size": -1' in server.failure("fixed")


def test_a_failed_warm_up_is_only_a_warning(server):
    assert "warm-up" in server.runtime("picky")["warnings"][0]
    assert grpc_raw(server, "picky", {"x": np.ones((5, 3), "f")})["y"].shape == (3, 5)


def test_a_busy_model_refuses_overload_drops_the_departed_and_leaves_probes_alone(server):
    def queue_is_full():
        try:
            flat_json(server, "spinner", {"turns": np.array(1)}, parameters={"timeout": 1000})
        except Refused as refused:
            assert refused.status == 503
            return "Exceeds maximum queue size" in refused.text
        return None

    def enqueue_over_grpc(timeout):
        # It may meet a probe in the queue and be refused.
        while True:
            call = server.stub.ModelInfer.future(grpc_request("spinner", FOREVER), timeout=timeout)
            if wait_until(lambda call=call: call.done() or queue_is_full()) and not call.done():
                return call

    occupant = server.stub.ModelInfer.future(grpc_request("spinner", FOREVER))
    wait_until(lambda: queue_is_full() is False, "the slot to be taken")

    waiting = enqueue_over_grpc(None)
    assert refusal(grpc_raw, server, "spinner", FOREVER).status == 503
    assert server.http.get("/v2/health/ready").status_code == 200
    assert grpc_raw(server, "dense", {"x": np.ones((1, 64), "f")})["y"].shape == (1, 64)
    waiting.cancel()
    wait_until(lambda: not queue_is_full(), "a cancelled call to be dropped")

    assert enqueue_over_grpc(1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: not queue_is_full(), "an expired call to be dropped")

    body = json.dumps({"inputs": [{"name": "turns", "datatype": "INT64", "shape": [], "data": [1]}]})
    headers = f"host: localhost\r\nContent-Length: {len(body)}"
    request = f"POST /v2/models/spinner/infer HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()

    def enqueue_over_rest_and_leave():
        with socket.create_connection(("127.0.0.1", server.rest_port)) as client:
            client.sendall(request)
            # It too may meet a probe in the queue, and then it has an answer to read.
            return wait_until(lambda: select.select([client], [], [], 0)[0] or queue_is_full()) is True

    wait_until(enqueue_over_rest_and_leave, "the REST call to be queued")
    wait_until(lambda: not queue_is_full(), "a disconnected call to be dropped")
    assert not occupant.done()


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_a_signal_lets_accepted_requests_finish(tmp_path, call):
    def rest_port_is_closed():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", server.rest_port)) != 0

    path = handler(tmp_path / "h.py", "meet('held', 'go')\nreturn inputs")
    with ThreadPoolExecutor() as pool, Server("--model_name", "m", "--model_path", path) as server:
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        held = pool.submit(call, server, "m", {"x": np.float32([1, 2])})
        wait_until((tmp_path / "held").exists, "the request to reach the handler")
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        wait_until(rest_port_is_closed, "the server to stop listening")
        # Even a stop without any grace takes a moment to drop its requests.
        with pytest.raises(TimeoutError):
            held.result(timeout=1)
        (tmp_path / "go").touch()
        assert held.result()["x"].tolist() == [1, 2]
        assert server.process.wait(30) == 0
