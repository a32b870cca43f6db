"""The client speaks plain KServe v2, so it works with Triton and MLServer."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import corkage_client as sdk
from harness import models
from harness.server import ROOT, free_ports

LAB = Path(os.environ.get("CORKAGE_LAB", Path.home() / ".cache/corkage-lab"))


@pytest.fixture(
    scope="module", params=[("triton-py", "pt", "triton"), ("mlserver", "mls", "mlserver")], ids=lambda p: p[2]
)
def peer(request, tmp_path_factory):
    launcher, environment, name = request.param
    if not (LAB / environment).exists():
        pytest.skip(f"needs {name}; run: bench/run lab {launcher}")
    folder = models.adder(tmp_path_factory.mktemp(name) / "tiny.onnx", shape=[None, 10]).parent
    ports = dict(zip(("http", "grpc"), free_ports(2), strict=True))
    command = [ROOT / f"bench/servers/{launcher}.sh", folder, *map(str, ports.values())]
    process = subprocess.Popen(
        command, env=os.environ | {"NAMES": "tiny", "TMPDIR": str(folder)}, start_new_session=True
    )
    try:
        for scheme, port in ports.items():
            with sdk.Client(f"{scheme}://127.0.0.1:{port}") as client:
                client.wait_until_ready("tiny", timeout=120)
        yield name, ports
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_calls(peer, kind, scheme):
    name, ports = peer
    x = np.random.default_rng(0).random((3, 10), "f")
    with kind(f"{scheme}://127.0.0.1:{ports[scheme]}") as client:
        assert client.is_live() is True
        assert client.is_ready() is True
        # MLServer answers that over gRPC with the code UNKNOWN.
        if (name, scheme) != ("mlserver", "grpc"):
            assert not client.is_ready("unknown")
        assert client.server_metadata()["name"] == name
        assert client.model_metadata("tiny").name == "tiny"
        assert [(status.name, status.state) for status in client.status()] == [("tiny", "READY")]
        for outputs in client.map("tiny", [{"x": x}] * 3):
            assert np.array_equal(outputs["y"], x + 1)
        with pytest.raises((sdk.NotFound, sdk.InvalidRequest), match="unknown"):
            client.infer("unknown", {"x": x})
        with pytest.raises(sdk.NotFound):
            client.devices()
        if name == "triton":
            assert client.infer("tiny", [list(range(10))], top_k=1)["y"].tolist() == [[b"10.000000:9"]]
            assert client.statistics("tiny")[0]["inference_count"] >= 9
            assert client.model_config("tiny")["max_batch_size"] == 64
            if scheme == "grpc":
                assert [outputs["y"].shape for outputs in client.stream("tiny", x)] == [(3, 10)]
