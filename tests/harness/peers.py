"""Triton and MLServer, each serving the model `tiny`, which adds 1 to rows of ten numbers."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import corkage_client as sdk
from harness import models
from harness.server import ROOT, free_ports

LAB = Path(os.environ.get("CORKAGE_LAB", Path.home() / ".cache/corkage-lab"))
# Each has its launcher and its environment in the lab.
PEERS = {"triton": ("triton-py", "pt"), "mlserver": ("mlserver", "mls")}


@contextmanager
def peer_server(name, folder):
    """Gives its ports by scheme."""
    launcher, environment = PEERS[name]
    if not (LAB / environment).exists():
        pytest.skip(f"needs {name}; run: bench/run lab {launcher}")
    models.adder(folder / "tiny.onnx", shape=[None, 10])
    ports = dict(zip(("http", "grpc"), free_ports(2), strict=True))
    command = [ROOT / f"bench/servers/{launcher}.sh", folder, *map(str, ports.values())]
    process = subprocess.Popen(
        command, env=os.environ | {"NAMES": "tiny", "TMPDIR": str(folder)}, start_new_session=True
    )
    try:
        for scheme, port in ports.items():
            with sdk.Client(f"{scheme}://127.0.0.1:{port}") as client:
                client.wait_until_ready("tiny", timeout=120)
        yield ports
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
