import shutil
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import pytest
from packaging.requirements import Requirement

import corkage
from harness.calls import grpc_raw
from harness.handlers import handler
from harness.server import ROOT, Server, write_config


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_only_its_own_packages(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"corkage", "corkage_client"}
    assert "corkage_client/wire/inference.binpb" in names


@pytest.mark.timeout(900)
def test_plain_pip_installs_a_working_server_from_git_and_from_a_wheel(request, wheel, tmp_path):
    if not request.config.getoption("--install"):
        pytest.skip("needs a package index; pass --install")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip = [tmp_path / "venv/bin/pip", "--quiet", "--disable-pip-version-check"]
    shutil.copy(ROOT / "examples/iris.onnx", tmp_path)
    handler(tmp_path / "code/echo.py", "return inputs")
    config = write_config(
        tmp_path / "config.json", {"iris": {"base_path": "iris.onnx"}, "echo": {"base_path": "code/echo.py"}}
    )
    inputs = {"measurements": np.float32([[5.1, 3.5, 1.4, 0.2]])}
    for source in (f"git+file://{ROOT}", wheel):
        subprocess.run([*pip, "install", source], check=True, cwd=tmp_path)
        with Server("--config_path", config, command=[tmp_path / "venv/bin/corkage"], cwd=tmp_path) as server:
            assert grpc_raw(server, "iris", inputs)["species"].tolist() == [b"setosa"]
            assert list(grpc_raw(server, "echo", inputs)) == ["measurements"]
        subprocess.run([*pip, "uninstall", "--yes", "corkage"], check=True)


def test_the_lock_files_hold_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    runtime, development = project["project"]["dependencies"], project["dependency-groups"]["dev"]
    for lock, wanted in (("requirements.lock", runtime), ("requirements-dev.lock", runtime + development)):
        lines = [line for line in (ROOT / lock).read_text().splitlines() if not line.startswith("#")]
        pinned = {pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
        assert [
            str(each)
            for each in map(Requirement, wanted)
            if pinned.get(each.name, "0") not in each.specifier or each.name not in pinned
        ] == []


def test_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path], check=True)
    generated = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert generated
    assert [
        path.name for path in generated if path.read_bytes() != (ROOT / path.relative_to(tmp_path)).read_bytes()
    ] == []


@pytest.mark.timeout(900)
def test_the_client_installs_alone(request, tmp_path):
    if not request.config.getoption("--install"):
        pytest.skip("needs a package index; pass --install")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "--quiet", "install", f"git+file://{ROOT}#subdirectory=client"], check=True)
    installed = subprocess.check_output([python, "-m", "pip", "freeze"], text=True).lower()
    assert not [name for name in ("openvino", "onnx", "fastapi", "uvicorn", "pydantic") if name in installed]
    assert list(tmp_path.glob("venv/lib/*/site-packages/corkage_client/py.typed"))
    program = "import sys, corkage_client as c; print(c.Client(sys.argv[1]).infer('iris', [[5, 3, 1, 0]])['species'])"
    with Server("--config_path", ROOT / "config.json") as server:
        for url in (f"http://{server.rest_address}", f"grpc://{server.grpc_address}"):
            assert subprocess.check_output([python, "-c", program, url], cwd=tmp_path) == b"[b'setosa']\n"


def test_both_distributions_have_one_version():
    assert tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["version"] == corkage.__version__
