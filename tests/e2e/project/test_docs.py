"""Runs or checks every block of code in the README and the reference, and keeps the manual in step with the code."""

import ast
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from corkage.devices.properties import parse_plugin_config
from corkage.engines.port_names import PortNames
from harness import hub, models
from harness.calls import flat_json
from harness.example_server import example_server
from harness.handlers import handler
from harness.manual import (
    ENVIRONMENT,
    GUIDES,
    PAGES,
    aimed_at,
    blocks_of,
    commands_in,
    copy_examples,
    started_by,
    starts_a_server,
)
from harness.replicas import POLICY
from harness.server import ROOT, Server, require_curl, run_corkage, write_config
from harness.text_models import WIDTH, TextModel

BLOCKS = [(page.name, block) for page in PAGES if page not in GUIDES for block in blocks_of(page)]
# A snippet that makes one of these calls has to print what matches its pattern.
PRINTED_BY = {
    '.classify("iris"': r"setosa\D+0\.9847.*versicolor\D+0\.0152",
    '.infer("iris", [[': r"9\.847\d+e-01.*b'setosa'",
    '.infer("iris", {': r"b'setosa' b'virginica'",
    '.map("iris"': r"\[\[9\.847\d+e-01 .*\n\[\[.* 9\.817\d+e-01\]\]",
    '.infer_table("iris"': r"setosa +0\.9847.*virginica +0\.9817.*versicolor +0\.9534",
    '.infer("minilm"': rf"^\(2, {WIDTH}\)$",
    ".stream(": r"\[2\]\D+3\D+5\D+7\D+11\]",
}


def blocks(language):
    return [pytest.param(block.text, id=page) for page, block in BLOCKS if block.language == language]


@pytest.fixture(scope="module")
def general_server(tmp_path_factory):
    with example_server(tmp_path_factory.mktemp("docs"), with_markup=False) as running:
        yield running


@pytest.fixture(scope="module")
def embedding_server(tmp_path_factory):
    """It stands in for the server that the how-to on embeddings starts."""
    folder = TextModel(tmp_path_factory.mktemp("embedder")).with_modules().folder
    with Server("--model_name", "minilm", "--model_path", folder, "--task", "embeddings") as running:
        yield running


@pytest.fixture
def server(request, text):
    return request.getfixturevalue("embedding_server" if '"embeddings"' in text else "general_server")


@pytest.fixture
def clone(tmp_path):
    shutil.copy(ROOT / "config.json", tmp_path)
    return copy_examples(tmp_path)


def test_every_block_is_of_a_known_kind():
    assert {block.language for _, block in BLOCKS} == {"sh", "python", "json", "yaml", "pbtxt", "text"}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("text", blocks("sh"))
def test_shell(server, clone, text):
    if "curl " in text:
        require_curl()
    if hub.MINILM in text:
        hub.download(hub.MINILM, "onnx/model.onnx")
    if hub.WHISPER in text:
        hub.converters_python()
    for command in commands_in(text):
        if command == "scripts/test":
            # Running them all would run this one again.
            result = subprocess.run([ROOT / command, "--collect-only", "-q"], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
            assert set(re.findall(r"(?m)^tests/(\w+)/.*::test_", result.stdout)) == {"unit", "e2e"}
        elif starts_a_server(command):
            with started_by(command, clone) as started:
                assert started.get("/v1/config")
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
        printed = subprocess.check_output([sys.executable, "snippet.py"], cwd=clone, text=True)
        patterns = [pattern for call, pattern in PRINTED_BY.items() if call in text]
        assert patterns, "say in PRINTED_BY what this snippet prints"
        assert [pattern for pattern in patterns if not re.search(pattern, printed, re.DOTALL)] == [], printed


@pytest.mark.parametrize("text", blocks("json"))
def test_json(server, clone, text):
    document = json.loads(text)
    if "model_config_list" in document:
        (clone / "config.json").write_text(text)
        assert run_corkage("check", cwd=clone).returncode == 0
    elif "model_name" in document:
        answer = flat_json(server, "iris", {"measurements": np.float32([[5.1, 3.5, 1.4, 0.2]])})
        np.testing.assert_allclose(document["outputs"]["probabilities"], answer["probabilities"], atol=1e-6)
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


@pytest.mark.parametrize("text", blocks("pbtxt"))
def test_graph(tmp_path, text):
    (tmp_path / "graph.pbtxt").write_text(text)
    handler(tmp_path / "handler.py", "return {'y': -np.asarray(inputs[0])}")
    with Server("--model_name", "m", "--model_path", tmp_path) as started:
        assert flat_json(started, "m", {"x": np.float32([3])})["y"].tolist() == [-3]


@pytest.mark.parametrize("text", blocks("yaml"))
def test_chart_values(text):
    if not shutil.which("helm"):
        pytest.skip("needs helm on the PATH")
    command = ["helm", "template", "m", ROOT / "helm/corkage", "--set=image.repository=corkage", "--values=-"]
    assert "kind: Deployment" in subprocess.check_output(command, input=text, text=True)


def links_of(page):
    return re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", page.read_text()))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in links_of(page):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {ROOT / path for path, _ in links_of(readme)} == set()


def test_the_generated_pages_are_current_and_explain_every_name(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/generate.py", tmp_path], check=True)
    written = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*.*")}
    stale = [name for name, text in written.items() if text != (ROOT / "docs" / name).read_text()]
    assert (len(written), stale) == (4, []), "run docs/generate.py"
    unexplained = r"(?m)^\| `.*` \| (?:\||Default|It is required)|^###+ .*\n\n(?=###? |#### `[a-z])"
    assert re.findall(unexplained, "".join(written.values())) == []


def test_troubleshooting_quotes_the_messages_as_the_code_has_them():
    sources = [path.read_text() for part in ("server", "client") for path in (ROOT / part).rglob("*.py")]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    messages = "\n".join(str(node.value) for node in nodes)
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = [part.strip() for cell in cells for text in re.findall("`(.*?)`", cell) for part in text.split("…")]
    assert quoted
    assert [text for text in quoted if text not in messages] == []
