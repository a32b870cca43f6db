"""Machines that are unlike a developer's: a read-only root, no locale, no CUDA."""

import ctypes.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw, strings
from harness.handlers import handler
from harness.server import CORKAGE, ROOT, Server, run_corkage, write_config
from harness.stand_ins import XetHub, answering
from harness.traffic import amount

# The first argument stays writable, and the rest is the command.
READ_ONLY = """
mount --bind "$0" "$0"
for folder in /tmp /var/tmp "$HOME" "$PWD"; do
  mount --rbind "$folder" "$folder"
  mount -o remount,bind,ro "$folder"
done
cd "$PWD"
exec "$@"
"""


@pytest.fixture
def read_only_but_for():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("needs unshare, and the right to make a mount namespace")
    return lambda folder: ["unshare", "--map-root-user", "--mount", "sh", "-ec", READ_ONLY, folder, *CORKAGE]


def test_under_a_read_only_root_the_cache_is_enough(read_only_but_for, tmp_path):
    body = "return [Tensor.from_elements('y', [str(os.access(each, os.W_OK)) for each in ('/tmp', Path.home())])]"
    provider = {"base_path": models.adder(tmp_path / "m.onnx"), "backend": "onnxruntime", "target_device": "AUTO:CPU"}
    config = {
        "provider": provider,
        "external": {"base_path": models.adder_with_weights_in(tmp_path / "own.onnx", "w", 2)},
        "code": {"base_path": handler(tmp_path / "code/h.py", body)},
    }
    (cache := tmp_path / "cache").mkdir()
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--cache_dir", cache, "--workers=2"]
    home = {"HOME": str(tmp_path), "TMPDIR": ""}
    with Server(*flags, command=read_only_but_for(cache), cwd=tmp_path, env=home) as server:
        assert [server.failure(name) or amount(server, name) for name in ("provider", "external")] == [1, 2]
        assert grpc_raw(server, "code", {"x": np.zeros(1)})["y"].tolist() == [b"False", b"False"]


def test_under_a_read_only_root_the_hub_downloads_through_xet(read_only_but_for, tmp_path):
    hub = XetHub(models.adder(tmp_path / "m.onnx", 6).read_bytes())
    (cache := tmp_path / "cache").mkdir()
    with answering(hub) as hub.url:
        variables = {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hub"), "TMPDIR": ""}
        variables |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "0"}
        flags = ["--model_name", "m", "--model_path", "hf://o/r/m.onnx", "--cache_dir", cache]
        with Server(*flags, command=read_only_but_for(cache), cwd=tmp_path, env=variables) as server:
            assert amount(server, "m") == 6


def test_a_model_that_needs_a_locale_loads_or_names_the_cure(tmp_path):
    path = models.lower_case(tmp_path / "m.onnx")
    # With a folder of locales named, glibc looks in no archive.
    result = run_corkage("inspect", path, "--backend=onnxruntime", env=os.environ | {"LOCPATH": str(tmp_path)})
    if result.returncode:
        assert "need the locale en_US.UTF-8" in result.stderr
        assert "localedef -i en_US -f UTF-8 en_US.UTF-8" in result.stderr
    if not os.path.exists("/usr/share/i18n/locales/en_US"):
        pytest.skip("needs the sources of locales, as in Debian's package locales")
    subprocess.run(["localedef", "-i", "en_US", "-f", "UTF-8", tmp_path / "en_US.UTF-8"], check=True)
    with Server(
        "--model_name=m", "--model_path", path, "--backend=onnxruntime", env={"LOCPATH": str(tmp_path)}
    ) as server:
        assert grpc_raw(server, "m", {"x": strings("ŻÓŁĆ")})["y"].tolist() == ["żółć".encode()]


@pytest.mark.timeout(900)
def test_the_build_for_cuda_serves_or_names_what_it_lacks(request, tmp_path):
    if not request.config.getoption("--install"):
        pytest.skip("needs a package index; pass --install")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, "onnxruntime-gpu"], check=True)
    swapped = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run_corkage("inspect", ROOT / "examples/iris.onnx", "--target_device=CUDA", env=swapped)
    # Which it is depends on whether this machine has CUDA's libraries, and then a driver.
    outcomes = ["CUDAExecutionProvider on CUDA; it cannot load lib", "CUDA failure", "CUDA is not available"]
    assert any(each in result.stderr for each in outcomes) if result.returncode else "CUDA" in result.stdout, result
    if not ctypes.util.find_library("cuda"):
        assert "CUDA" not in run_corkage("devices", env=swapped, check=True).stdout
