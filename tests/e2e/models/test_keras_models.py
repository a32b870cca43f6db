"""Whatever a Keras model is sent, as TFLite or as TensorFlow's files, its answer is its framework's or an error.

`--keras` sets how many random models are tried, and `--keras_steps` adds a model for each step that they are made of.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import numpy as np
import pytest

from harness.calls import Refused, grpc_raw, refusal
from harness.configurable_server import ConfigurableServer
from harness.server import ROOT

AT_ONCE = 20
FILES = {"tflite.tflite": "tflite.npz", "saved_model": "saved_model.npz", "frozen.pb": "saved_model.npz"}
# OpenVINO by itself gets each of these wrong. The values are the engines that serve its TFLite file and its SavedModel
# without TensorFlow, where None is a refusal. tests/data/make_keras_faults.py made the files.
FAULTS = {
    "Conv2DTranspose(3, 3, strides=2, padding=same, activation=relu)": ("litert", "openvino"),
    "Resizing(5, 11, nearest)": ("litert", "openvino"),
    "log_softmax -1": ("litert", "openvino"),
    "tile": ("litert", "openvino"),
    "lrn 1": ("litert", "openvino"),
    "scatter_nd": ("litert", "openvino"),
    "strided slice with a new axis": ("openvino", "openvino"),
    "fake_quant 8 narrow=True 0.2": ("openvino", "openvino"),
    "max_pool over channels": (None, None),
    # A model at an odd place here takes any number of rows, as this one has to.
    "tile and pick a row": ("litert", "openvino"),
    "sort and dilate": ("openvino", "openvino"),
}


def tensorflow_environment():
    if not (folder := os.environ.get("CORKAGE_TEST_TENSORFLOW")):
        pytest.skip("needs TensorFlow; run it under scripts/with-tensorflow")
    return {"PYTHONPATH": folder, "TF_CPP_MIN_LOG_LEVEL": "3"}


@pytest.fixture(scope="module")
def with_tensorflow(tmp_path_factory):
    flags = ["--file_system_poll_wait_seconds", 0]
    site = ConfigurableServer(tmp_path_factory.mktemp("tensorflow"), *flags, env=tensorflow_environment())
    with site.server:
        yield site


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """The folder of each model, by its step."""
    with tarfile.open(ROOT / "tests/data/keras_faults.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("faults"), filter="data")
    return {(each / "steps.txt").read_text(): each for each in folder.iterdir()}


def is_same(expected, actual):
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype) or expected.dtype.kind != "f":
        return expected.dtype == actual.dtype and np.array_equal(expected, actual)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
    return np.allclose(actual, expected, rtol=0, atol=1e-3 * largest, equal_nan=True)


def try_files(site, paths, seen, wrong):
    """Serves the files with default settings, sends their requests, and gives the engine of each."""
    site.serve(**{f"m{index}": {"base_path": path} for index, path in enumerate(paths)})
    engines = []
    for index, path in enumerate(paths):
        described = site.server.http.get(f"/v2/models/m{index}")
        engines.append(site.server.runtime(f"m{index}")["backend"] if described.is_success else None)
        seen[engines[-1] or "not loaded"] += 1
        answers = np.load(path.with_name(FILES[path.name]))
        for key in (each for each in answers if each.startswith("x") and described.is_success):
            try:
                outputs = grpc_raw(site.server, f"m{index}", {described.json()["inputs"][0]["name"]: answers[key]})
            except Refused:
                seen["refused"] += 1
                continue
            seen["answered"] += 1
            if not is_same(answers[f"y{key[1:]}"], *outputs.values()):
                wrong.append(f"{path} on {engines[-1]}: {path.with_name('steps.txt').read_text()}")
    site.serve()
    return engines


@pytest.mark.parametrize("step", FAULTS)
def test_a_known_fault_is_mended_or_refused(unpolled, faults, step):
    seen, wrong = Counter(), []
    paths = [faults[step] / name for name in FILES if (faults[step] / name).exists()]
    engines = dict(zip((path.name for path in paths), try_files(unpolled, paths, seen, wrong), strict=True))
    assert [engines.get(name) for name in FILES] == [*FAULTS[step], FAULTS[step][1]]
    assert (wrong, seen["refused"]) == ([], 0)
    assert seen["answered"] >= sum(map(bool, engines.values()))


def test_only_another_engine_can_agree(unpolled, faults):
    unpolled.serve(
        **{name: {"base_path": faults["strided slice with a new axis"] / name} for name in FILES}
    ).raise_for_status()
    lite, *others = (unpolled.server.runtime(name)["verification"] for name in FILES)
    assert (lite["status"], lite["reference"]) == ("agrees", "LiteRT")
    assert all(each["status"] == "unchecked" and "the extra tensorflow" in each["reason"] for each in others)


def test_a_tflite_file_keeps_its_names_on_litert_and_fails_where_it_may_not_move(unpolled, faults):
    moved, fixed = ({"base_path": faults["tile"] / "tflite.tflite"} | own for own in ({}, {"backend": "openvino"}))
    unpolled.serve(moved=moved, fixed=fixed, off=fixed | {"verify": "off"})
    server = unpolled.server
    assert "'moved' goes to LiteRT, because OpenVINO and LiteRT disagree" in server.log
    assert "OpenVINO and LiteRT disagree" in server.failure("fixed")
    names = [
        [port["name"] for side in ("inputs", "outputs") for port in server.get(f"/v2/models/{name}")[side]]
        for name in ("moved", "off")
    ]
    assert names[0] == names[1]
    answers = np.load(faults["tile"] / "tflite.npz")
    assert is_same(answers["y0"], grpc_raw(server, "moved", {"x": answers["x0"]}, outputs=["y"])["y"])


@pytest.mark.parametrize("name", FILES)
def test_a_row_that_is_not_there_is_not_taken_from_an_earlier_request(unpolled, faults, name):
    unpolled.serve(m={"base_path": faults["tile and pick a row"] / name}).raise_for_status()
    port, x = unpolled.server.get("/v2/models/m")["inputs"][0]["name"], np.ones((2, 7, 8, 3), "f")
    assert grpc_raw(unpolled.server, "m", {port: x})
    refused = refusal(grpc_raw, unpolled.server, "m", {port: x[:1]})
    assert (refused.status, "out of bounds" in refused.text) == (400, True)


@pytest.mark.slow
def test_tensorflow_runs_a_pulled_graph_only_if_it_is_trusted(with_tensorflow, tmp_path):
    shutil.copy(ROOT / "tests/data/linear.pb", tmp_path)
    (tmp_path / ".pulled.json").write_text("{}")
    with_tensorflow.serve(pulled={"base_path": tmp_path}, trusted={"base_path": tmp_path, "trust_remote_code": True})
    statuses = [with_tensorflow.server.runtime(name)["verification"]["status"] for name in ("pulled", "trusted")]
    assert statuses == ["unchecked", "agrees"]


@pytest.mark.slow
def test_tensorflow_is_the_reference_and_the_last_resort(with_tensorflow, faults):
    seen, wrong = Counter(), []
    paths = [faults["max_pool over channels"] / name for name in ("saved_model", "frozen.pb")]
    assert try_files(with_tensorflow, paths, seen, wrong) == ["tensorflow"] * 2
    assert (wrong, seen["answered"]) == ([], 6)
    checked = {name: faults["log_softmax -1"] / name for name in ("saved_model", "frozen.pb")}
    checked |= {name: ROOT / "tests/data" / name for name in ("signatures", "defaults")}
    with_tensorflow.serve(**{name: {"base_path": path} for name, path in checked.items()}).raise_for_status()
    for name in checked:
        verification = with_tensorflow.server.runtime(name)["verification"]
        assert (verification["status"], verification["reference"]) == ("agrees", "TensorFlow")


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_no_answer_differs_from_the_frameworks(unpolled, with_tensorflow, tmp_path, pytestconfig):
    program = [sys.executable, ROOT / "tests/harness/keras_models.py"]
    names = {"random": map(str, range(pytestconfig.getoption("--keras")))}
    for folder, some in (names | ({"steps": ["all"]} if pytestconfig.getoption("--keras_steps") else {})).items():
        subprocess.run([*program, tmp_path / folder, *some], env=os.environ | tensorflow_environment(), check=True)
    wrong = []
    for label, site, name in (
        ("TFLite", unpolled, "tflite.tflite"),
        ("SavedModel", unpolled, "saved_model"),
        ("SavedModel with TensorFlow", with_tensorflow, "saved_model"),
    ):
        paths, seen = sorted(tmp_path.glob(f"*/*/{name}")), Counter()
        for start in range(0, len(paths), AT_ONCE):
            try_files(site, paths[start : start + AT_ONCE], seen, wrong)
        print(f"{label}: {len(paths)} files, {dict(seen)}")
        # Otherwise the test would pass by refusing, or by comparing a library with itself.
        assert seen["openvino"] > len(paths) / 5
        assert seen["answered"] > 1.5 * len(paths)
    assert not wrong, "\n".join(dict.fromkeys(wrong))
