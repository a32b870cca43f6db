"""Runs every snippet in the README and the manual. Only `text` blocks, which are not runnable, are left out."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.devices.properties import parse_plugin_config
from corkage.engines.port_names import PortNames
from harness import hub, models
from harness.calls import flat_json
from harness.example_server import example_server
from harness.generative import language, serving
from harness.replicas import POLICY
from harness.server import ROOT, Server, require_curl, run_corkage, write_config
from harness.text_models import TextModel

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    (page.name, *block) for page in PAGES for block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def blocks(language):
    return [pytest.param(text, id=page) for page, kind, text in BLOCKS if kind == language]


@pytest.fixture(scope="module")
def general_server(tmp_path_factory):
    with example_server(tmp_path_factory.mktemp("docs"), with_markup=False) as running:
        yield running


@pytest.fixture(scope="module")
def embedding_server(tmp_path_factory):
    """It stands in for the server of the manual's command, under both names that the manual gives that model."""
    folder = TextModel(tmp_path_factory.mktemp("embedder")).folder
    entries = {name: {"base_path": folder, "task": "embeddings"} for name in ("minilm", hub.MINILM)}
    with Server("--config_path", write_config(folder / "served.json", entries)) as running:
        yield running


@pytest.fixture(scope="module")
def chat_server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("chat"), dict.fromkeys(("smol", hub.SMOLLM), language())) as running:
        yield running


@pytest.fixture
def server(request, text):
    kind = "embedding" if "embeddings" in text else "chat" if "chat" in text else "general"
    return request.getfixturevalue(f"{kind}_server")


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "config.json", tmp_path)
    return tmp_path


def aimed_at(server, text):
    return text.replace("localhost:8000", server.rest_address).replace("localhost:9000", server.grpc_address)


def test_every_block_is_of_a_known_kind():
    assert {kind for _, kind, _ in BLOCKS} == {"sh", "python", "json", "text"}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("text", blocks("sh"))
def test_shell(server, clone, text, tmp_path_factory):
    if "curl " in text:
        require_curl()
    if hub.MINILM in text:
        hub.download(hub.MINILM, "onnx/model.onnx")
    if re.search(f"--source_model ({hub.SMOLLM}|{hub.WHISPER})", text):
        hub.converters_python()
    for command in re.split(r"\n(?=\S)", text.strip()):
        if command == "scripts/test":
            # Running them all would run this one again.
            result = subprocess.run([ROOT / command, "--collect-only", "-q"], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
            assert set(re.findall(r"(?m)^tests/(\w+)/.*::test_", result.stdout)) == {"unit", "e2e"}
        elif command == "scripts/serve" or re.match(r"corkage --(model|config|source)_", command):
            program, *flags = shlex.split(command)
            launcher = {"command": [ROOT / program]} if program != "corkage" else {}
            # Two pages fetch the same model, which is then converted only once.
            shared = {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "manual")} if hub.SMOLLM in flags else {}
            with Server(*flags, cwd=clone, env=shared, **launcher) as started:
                assert [started.failure(name) for name in started.get("/v1/config") if started.failure(name)] == []
        else:
            result = subprocess.run(
                aimed_at(server, command), shell=True, cwd=clone, env=ENVIRONMENT, capture_output=True, text=True
            )
            assert result.returncode == 0, (command, result)
            assert '"error"' not in result.stdout, (command, result)


@pytest.mark.parametrize("text", blocks("python"))
def test_python(server, clone, text):
    (clone / "snippet.py").write_text(aimed_at(server, text))
    if "OvmsPythonModel" in text:
        with Server("--model_name", "m", "--model_path", clone / "snippet.py") as started:
            assert flat_json(started, "m", {"x": np.float32([[0, 1, 4, 9]])}, parameters={"gain": 2})["y"].tolist() == [
                [0, 2, 4, 6]
            ]
    else:
        assert subprocess.check_output([sys.executable, "snippet.py"], cwd=clone)


@pytest.mark.parametrize("text", blocks("json"))
def test_json(server, clone, text):
    document = json.loads(text)
    if "model_config_list" in document:
        (clone / "config.json").write_text(text)
        assert run_corkage("check", cwd=clone).returncode == 0
    elif "model_name" in document:
        answer = flat_json(server, "iris", {"measurements": np.float32([[5.1, 3.5, 1.4, 0.2]])})
        np.testing.assert_allclose(document["outputs"][0]["data"], answer["probabilities"][0], atol=1e-6)
    elif padding := document.get("dynamic_batching", {}).get("padding"):
        tokens = ("INT64", [None, None])
        nodes = [("Max", " ".join(padding["inputs"]), *padding["trim"])]
        ports = dict.fromkeys(padding["inputs"], tokens), dict.fromkeys(padding["trim"], tokens)
        models.save_onnx(clone / document["base_path"], nodes, *ports)
        assert run_corkage("check", write_config(clone / "config.json", {document["name"]: document})).returncode == 0
    elif "routing" in document:
        for version in (1, 2, 3):
            models.adder(clone / document["base_path"] / f"{version}/model.onnx")
        assert run_corkage("check", write_config(clone / "config.json", {document["name"]: document})).returncode == 0
    elif "base_path" in document:
        models.identity(clone / document["base_path"], shape=[1, 3, 224, 224])
        assert run_corkage("check", write_config(clone / "config.json", {document["name"]: document})).returncode == 0
    elif "detector" in document:
        models.adder(clone / "detector/1/model.onnx")
        models.ir_dense(clone / "detector/2/model.xml").with_suffix(".bin").unlink()
        with Server("--model_name", "detector", "--model_path", clone / "detector") as started:
            assert started.get("/v1/config") == document
    elif "methodConfig" in document:
        assert document == json.loads(POLICY)
    elif "inputs" in document:
        assert PortNames.model_validate(document).inputs
    else:
        assert parse_plugin_config(document).per_device


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                    page.name,
                    anchor,
                )


def test_every_setting_is_in_the_manual():
    named = set(re.findall(r"`(?:--)?(\w+)`", (ROOT / "docs/configuration.md").read_text()))
    assert {*ModelSettings.model_fields, *ServerSettings.model_fields} - named == set()
