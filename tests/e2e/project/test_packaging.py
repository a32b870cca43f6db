import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from itertools import chain

import cv2
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import corkage
from harness import models
from harness.calls import EVERY_TRANSPORT, grpc_raw, strings
from harness.generative import content, schema_format, tiny
from harness.handlers import graph, handler, python_node
from harness.mock_hub import mock_hub
from harness.server import ROOT, Server, require_curl, write_config
from harness.stand_ins import AnyKeysBucket, XetHub, answering
from harness.text_models import TextModel, assert_close, embed
from harness.traffic import ZEROS

pytestmark = pytest.mark.real_start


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


@pytest.mark.timeout(900)
def test_the_lowest_versions_that_are_declared_work(request, tmp_path):
    if not request.config.getoption("--install"):
        pytest.skip("needs a package index; pass --install")
    require_curl()
    uv, python = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    lowest = ["--resolution=lowest-direct", "--only-binary=:all:", "-r", ROOT / "pyproject.toml"]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    # TensorFlow alone would take longer than all the rest.
    lowest += [f"--extra={name}" for name in extras if name != "tensorflow"]
    subprocess.run([*uv, "pip", "install", "--python", python, *lowest], check=True)
    source = {"PYTHONPATH": f"{ROOT / 'server'}:{ROOT / 'client'}"}

    handler(tmp_path / "code/h.py", "return [Tensor('y', inputs[0])]")
    config = {
        "iris": {"base_path": ROOT / "examples/iris.onnx"},
        "image": {"base_path": models.ir_copy(tmp_path / "image.xml", [1, 2, 2, 3], layout="NHWC")},
        "graph": {"base_path": graph(tmp_path / "code", "x", "y", python_node("h", "IN:x", "OUT:y"))},
        "lite": {"base_path": ROOT / "tests/data/signatures.tflite"},
        "stored": {"base_path": "s3://b/m"},
        "hub": {"base_path": "hf://o/r/m.onnx"},
        "text": {"base_path": (encoder := TextModel(tmp_path / "text").with_modules()).folder, "task": "embeddings"},
        "chat": {"base_path": tiny("language.gguf")},
        "whisper": {"base_path": tiny("whisper")},
    }
    adder = models.adder(tmp_path / "m.onnx").read_bytes()
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--cache_dir", tmp_path / "cache"]
    flower = {"inputs": [{"name": "measurements", "datatype": "FP32", "shape": [1, 4], "data": [5, 3, 1, 0]}]}
    program = "import sys, corkage_client as c; print(c.Client(sys.argv[1]).infer('iris', [[5, 3, 1, 0]])['species'])"
    picture = strings(cv2.imencode(".jpg", np.full((8, 8, 3), 128, "u1"))[1].tobytes())
    with answering(AnyKeysBucket({"m/1/m.onnx": adder})) as bucket, answering(hub := XetHub(adder)) as hub.url:
        variables = source | {"S3_ENDPOINT": bucket, "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "0"}
        for transport, more in (("grpcio", {}), ("h2", {"OTEL_TRACES_EXPORTER": "console"})):
            own = [*flags, "--metrics_enable", "--grpc_transport", transport]
            with Server(*own, command=[python, "-m", "corkage"], env=variables | more) as server:
                assert [server.failure(name) for name in config] == [""] * len(config)
                assert server.runtime("lite")["verification"]["reference"] == "LiteRT"
                for call in EVERY_TRANSPORT:
                    assert [call(server, name, ZEROS)["y"][0, 0] for name in ("graph", "stored", "hub")] == [0, 1, 1]
                assert (grpc_raw(server, "image", {"x": picture})["y"] == 128).all()
                assert_close(embed(server, "text", ["a red ship", "b"]), encoder.means(["a red ship", "b"]))
                assert content(server, "chat", response_format=schema_format({"const": 7})) == "7"
                form = {"model": (None, "whisper"), "file": (ROOT / "tests/data/spoken_sentence.ogg").read_bytes()}
                assert server.http.post("/v1/audio/transcriptions", files=form).json()["text"]
                url = f"http://{server.rest_address}"
                curl = ["curl", "-sf", "--http2", f"{url}/v2/models/iris/infer", "-d", json.dumps(flower)]
                assert b"setosa" in subprocess.check_output(curl)
                for each in (url, f"grpc://{server.grpc_address}"):
                    assert subprocess.check_output([python, "-c", program, each], env=source) == b"[b'setosa']\n"
                status = subprocess.check_output([python, "-m", "corkage", "status", url], env=source)
                assert (b"iris" in status, server.metric("corkage_model_ready")) == (True, len(config))
                assert server.get("/openapi.json")["paths"]
    TextModel(tmp_path / "hub/org/repo")
    with mock_hub(tmp_path / "hub") as hub:
        pull = [python, "-m", "corkage", "--pull", "--source_model", "org/repo", "--cache_dir", tmp_path / "cache"]
        subprocess.run(pull, env=hub.environment | source, check=True)


@pytest.mark.parametrize(("project", "packages"), [(".", ["server", "client"]), ("client", ["client"])])
def test_whatever_is_imported_is_declared(project, packages):
    declared = tomllib.loads((ROOT / project / "pyproject.toml").read_text())["project"]
    wanted = chain(declared["dependencies"], *declared.get("optional-dependencies", {}).values())
    names = {canonicalize_name(Requirement(each).name) for each in wanted}
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    # These run in the environment of a model's owner, and in the converter's.
    text = "".join(each.read_text() for each in files if not {"libraries", "in_transformers.py"} & {*each.parts})
    imported = set(re.findall(r"(?m)^\s*(?:from|import) (\w+)[\w.]*(?: import | as |$)", text))
    providers = {name: set(map(canonicalize_name, each)) for name, each in packages_distributions().items()}
    foreign = imported - sys.stdlib_module_names - {"corkage", "corkage_client"}
    assert "numpy" in foreign
    assert sorted(name for name in foreign if not providers.get(name, {name}) & names) == []


def test_the_client_declares_the_same_lowest_versions_as_the_server():
    server, client = (tomllib.loads((ROOT / each / "pyproject.toml").read_text()) for each in (".", "client"))
    assert set(client["project"]["dependencies"]) <= set(server["project"]["dependencies"])
