"""Handlers in virtual environments of their own, and their requirements."""

import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from harness import models
from harness.calls import DTYPES, assert_same_bits, grpc_raw, strings
from harness.handlers import graph, handler, python_node
from harness.pipelines import node, pipeline
from harness.server import Server

X = {"x": np.float32([[1, 2, 3, 4]])}
REPORT = """
import clash, importlib.util
others = [name for name in ("ml_dtypes", "grpc", "openvino", "pydantic") if importlib.util.find_spec(name)]
return {"y": " ".join([clash.VERSION, *others])}
"""
EVERYTHING = """
answer = await models.infer("add", [[1, 2, 3, 4]])
return {"versions": f"{sys.version_info[:2]} {np.__version__[0]}", "y": answer["y"], **{t.name: t for t in inputs}}
"""
SPAWNING = """
def initialize(self, kwargs):
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        self.size = pool.apply(len, [Tensor("t", b"abc")])
"""


def environment(folder, with_numpy=True, **packages):
    """It borrows NumPy from the tests' own, so no package index is needed. A package is a version, or its metadata."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (site / path.name).symlink_to(path)
    for name, version in packages.items():
        (site / f"{name}.py").write_text(f"VERSION = {version!r}")
        (site / f"{name}-0.dist-info").mkdir()
        (site / f"{name}-0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder


def test_two_handlers_use_clashing_versions_and_see_none_of_the_servers_packages(unpolled, tmp_path):
    path = handler(tmp_path / "h.py", REPORT, SPAWNING)
    environment(unpolled.config.parent / "old", clash="1.0")
    new = environment(tmp_path / "new", clash="2.0")
    steps = pipeline("steps", node("n", str(path), options={"python": "old"}, x="request.x"), y="n.y")
    unpolled.serve(
        {"pipeline_config_list": [steps]},
        old={"base_path": path, "python": "old"},
        new={"base_path": path, "python": new / "bin/python"},
    )
    answers = [grpc_raw(unpolled.server, name, X)["y"].item() for name in ("old", "new", "steps")]
    assert answers == [b"1.0", b"2.0", b"1.0"]
    assert unpolled.server.runtime("old")["properties"]["python"] == ".../old"


def test_the_flag_starts_at_the_current_folder_and_reaches_a_graphs_nodes(tmp_path):
    environment(tmp_path / "env", clash="3.0")
    handler(tmp_path / "g/node.py", REPORT)
    graph(tmp_path / "g", "x", "y", python_node("node", "IN:x", "OUT:y"))
    with Server("--model_name", "g", "--model_path", "g", "--python", "env", cwd=tmp_path) as server:
        assert grpc_raw(server, "g", X)["y"].item() == b"3.0"


def test_an_environment_that_cannot_work_fails_the_load(unpolled, tmp_path):
    path, bare = handler(tmp_path / "h.py", "return inputs"), environment(tmp_path / "my env", with_numpy=False)
    (elder := tmp_path / "elder").write_text("""#!/bin/sh\necho '{"version": [3, 9, 1], "packages": []}'""")
    elder.chmod(0o755)
    reasons = {
        bare: f"lacks NumPy; run: uv pip install -p '{bare}/bin/python' numpy",
        tmp_path / "none": "No such file or directory; name a virtual environment",
        shutil.which("false"): "does not work as a Python interpreter",
        elder: "is Python 3.9, and a handler needs 3.11 or newer",
    }
    entries = {f"h{index}": {"base_path": path, "python": python} for index, python in enumerate(reasons)}
    unpolled.serve(**entries, model={"base_path": models.adder(tmp_path / "m.onnx"), "python": bare})
    for name, reason in zip(entries, reasons.values(), strict=True):
        assert unpolled.server.failure(name).startswith("python: ")
        assert reason in unpolled.server.log
    assert "python does not apply to a model file" in unpolled.server.failure("model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_requirements_that_are_not_met_are_named_with_the_command(unpolled, tmp_path, encoding):
    python = environment(tmp_path / "env", clash="1.0", extended="3\nRequires-Dist: plugin; extra == 'more'")
    listing = tmp_path / "code/requirements.txt"
    entries = {
        "lenient": {"base_path": handler(listing.with_name("h.py"), "return inputs"), "python": python},
        "needy": {"base_path": handler(listing.with_name("n.py"), "return inputs", "import absent"), "python": python},
    }
    lines = ["# Pinned", "--index-url https://example.invalid", "NumPy>=1 \\", "  --hash=sha256:0", "-r more.txt"]
    lines += ["Clash >= 2  # for speed", "old; python_version < '3'", "./local/path", "extended[more]"]
    listing.write_text("\r\n".join(lines), encoding)
    listing.with_name("more.txt").write_text("absent\n-r requirements.txt")
    unpolled.serve(**entries)
    report = (
        "requirements.txt asks for absent (not installed), Clash>=2 (1.0 is installed), plugin (not installed); "
        f"run: uv pip install -p {python}/bin/python -r {listing}"
    )
    # A handler that starts all the same has always been served.
    assert (list(grpc_raw(unpolled.server, "lenient", X)), report in unpolled.server.log) == (["x"], True)
    assert f"No module named 'absent'»; {report}" in unpolled.server.log
    assert "requirements.txt asks for absent (not installed)" in unpolled.server.failure("needy")

    listing.write_text("clash=1.0")
    unpolled.server.reload()
    assert "requirements.txt was not checked: 'clash=1.0' in requirements.txt is not a" in unpolled.server.log
    listing.write_text("numpy; 'a' in extras")
    unpolled.server.reload()
    assert unpolled.server.failure("lenient") == ""


def test_a_handler_may_read_many_files_in_its_folder_as_it_starts(unpolled, tmp_path):
    for number in range(900):
        (tmp_path / f"{number:0{number % 90}}.txt").touch()
    reading = "for path in Path(__file__).parent.glob('*.txt'): path.read_text()"
    unpolled.serve(reader={"base_path": handler(tmp_path / "h.py", "return inputs", reading)})
    assert unpolled.server.failure("reader") == ""


def test_an_environment_within_the_handlers_folder_is_not_watched(unpolled, tmp_path):
    (site,) = environment(tmp_path / "venv").glob("lib/*/site-packages")
    (data := site / "data.txt").write_text("1")
    path = handler(tmp_path / "h.py", "return inputs", f"open({str(data)!r}).close()")
    unpolled.serve(inside={"base_path": path, "python": tmp_path / "venv"})
    data.write_text("22")
    assert unpolled.server.reload().status_code == 200


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("program", "numpy"), [("python3.14", "2"), (sys.executable, "1")], ids=["python", "numpy"])
def test_another_python_and_an_old_numpy_after_the_command_that_is_advised(request, unpolled, tmp_path, program, numpy):
    if not request.config.getoption("--install") or not shutil.which(program):
        pytest.skip(f"needs {program} and a package index; pass --install")
    subprocess.run([program, "-m", "venv", tmp_path / "env"], check=True)
    path = handler(tmp_path / "h.py", EVERYTHING, signature="inputs, models", keyword="async def")
    (tmp_path / "requirements.txt").write_text(f"numpy=={numpy}.*")
    unpolled.serve(
        add={"base_path": models.adder(tmp_path / "add.onnx")}, own={"base_path": path, "python": tmp_path / "env"}
    )
    # The command holds absolute paths, so a server without a key gives it whole only in its log.
    advice = next(line for line in unpolled.server.log.splitlines() if "run: " in line and str(tmp_path) in line)
    subprocess.run(shlex.split(advice.partition("run: ")[2]), check=True)
    unpolled.server.reload()

    inputs = {name: np.arange(20_000).astype(dtype) for name, dtype in DTYPES.items() if name != "BYTES"}
    answer = grpc_raw(unpolled.server, "own", inputs | {"BYTES": strings("é")})
    version = (3, 14) if program == "python3.14" else sys.version_info[:2]
    assert answer["versions"].item().decode() == f"{version} {numpy}"
    assert unpolled.server.runtime("own")["backend_version"].startswith(f"3.{version[1]}.")
    assert (answer["y"].tolist(), answer["BYTES"].tolist()) == ([[2, 3, 4, 5]], ["é".encode()])
    for name, array in inputs.items():
        assert_same_bits(answer[name], array)
