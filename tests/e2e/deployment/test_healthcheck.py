"""The image's health check, given the command lines of real servers."""

import runpy
import ssl

import pytest

from harness.certificates import make_certificate
from harness.server import ROOT, Server, free_ports, wait_until, write_config

check = runpy.run_path(str(ROOT / "docker/healthcheck.py"))["main"]


def test_it_follows_readiness_on_each_port(tmp_path):
    config = write_config(tmp_path / "config.json", {"m": {"base_path": "absent"}})
    (probe_port,) = free_ports(1)
    with Server("--config_path", config, "--strict_readiness", "--probe_port", probe_port, wait=False) as server:
        lines = [server.flags, ["--port", str(server.grpc_port)], [f"--rest-port={server.rest_port}"]]
        assert [check(line) for line in lines] == ["the server is not ready"] * 3
        write_config(config, {"m": {"base_path": ROOT / "examples/iris.onnx"}})
        wait_until(lambda: server.http.get("/v2/health/ready").status_code == 200)
        assert [check(line) for line in lines] == [0] * 3
    assert all("does not answer" in check(line) for line in lines)


@pytest.mark.parametrize("mutual", [False, True])
def test_it_needs_no_certificate(tmp_path, mutual):
    certificate, key = make_certificate(tmp_path)
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, key)
    tls = [f"--tls_cert={certificate}", f"--tls_key={key}", *([f"--tls_client_ca={certificate}"] if mutual else [])]
    with Server("--config_path", ROOT / "config.json", *tls, tls=context) as server:
        lines = [server.flags, [f"--port={server.grpc_port}", *tls]]
        assert [check(line) for line in lines] == [0, 0]
    assert all("does not answer" in check(line) for line in lines)
