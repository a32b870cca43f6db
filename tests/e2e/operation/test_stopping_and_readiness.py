import signal
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, refusal
from harness.certificates import make_certificate
from harness.handlers import handler
from harness.server import ROOT, Server, free_ports, wait_until, write_config
from harness.traffic import ZEROS, amount


def is_ready(server):
    over_rest = server.http.get("/v2/health/ready").status_code == 200
    return over_rest and server.stub.ServerReady(service_pb2.ServerReadyRequest()).ready


@pytest.mark.real_start
def test_sigterm_fails_readiness_keeps_serving_and_finishes_what_it_accepted(tmp_path):
    config = {
        "held": {"base_path": handler(tmp_path / "h.py", "meet('held', 'go')\nreturn inputs")},
        "quick": {"base_path": models.adder(tmp_path / "m.onnx")},
    }
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--drain_seconds", 3]
    with Server(*flags) as server, ThreadPoolExecutor() as pool:
        held = [pool.submit(call, server, "held", ZEROS) for call in BOTH_PROTOCOLS]
        wait_until((tmp_path / "held").exists)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_ready(server))
        assert [call(server, "quick", ZEROS)["y"][0, 0] for call in BOTH_PROTOCOLS] == [1, 1]
        assert server.http.get("/v2").headers["connection"] == "close"
        wait_until(lambda: "Stopping" in server.log)
        (tmp_path / "go").touch()
        assert [list(call.result()) for call in held] == [["x"], ["x"]]
        assert server.process.wait(30) == 0


def test_strict_readiness_waits_for_every_model_once(tmp_path):
    config = {"good": {"base_path": models.adder(tmp_path / "good.onnx")}, "late": {"base_path": "late.onnx"}}
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--file_system_poll_wait_seconds", 0.05]
    with Server(*flags, "--strict_readiness", wait=False) as server:
        wait_until(lambda: "Not ready until these load: late" in server.log)
        assert not is_ready(server)
        assert amount(server, "good") == 1
        models.adder(tmp_path / "late.onnx")
        wait_until(lambda: is_ready(server))
        (tmp_path / "late.onnx").unlink()
        wait_until(lambda: server.failure("late"))
        assert is_ready(server)


def test_grpc_channel_arguments_reach_the_transport():
    arguments = "grpc.max_receive_message_length=1000, grpc.primary_user_agent=mine"
    with Server(
        "--config_path", ROOT / "config.json", "--grpc_channel_arguments", arguments, "--grpc_transport=grpcio"
    ) as server:
        assert grpc_raw(server, "iris", {"measurements": np.ones((1, 4), "f")})
        assert refusal(grpc_raw, server, "iris", {"measurements": np.ones((100, 4), "f")}).status == 413


def test_the_probe_port_needs_no_certificate_and_answers_nothing_else(tmp_path):
    certificate, key = make_certificate(tmp_path / "tls")
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, key)
    flags = ["--tls_cert", certificate, "--tls_key", key, "--tls_client_ca", certificate]
    (port,) = free_ports(1)
    with Server("--config_path", ROOT / "config.json", *flags, "--probe_port", port, tls=context) as server:
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/iris", "/metrics")
        answers = [httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False) for path in paths]
        # The harness holds an idle TLS connection, which must not be waited for.
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "ERROR" not in server.log
    assert [answer.status_code for answer in answers] == [200, 200, 404, 404]
