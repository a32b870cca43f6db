import os
import select
import socket

import pytest


@pytest.fixture
def no_metadata_service(monkeypatch, tmp_path):
    """Every cloud's metadata address leads to a port on loopback, and nothing may ask it."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "S3_"))]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as stub:
        address = f"127.0.0.1:{stub.getsockname()[1]}"
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{address}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield
        assert not select.select([stub], [], [], 0)[0], "the metadata service was asked"
