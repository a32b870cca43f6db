"""Every model format, from one file and from version folders."""

import shutil

import numpy as np
import openvino as ov
import pytest
from openvino import opset15 as ops
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

from harness import models
from harness.calls import BOTH_PROTOCOLS, flat_json, grpc_raw
from harness.server import ROOT, Server, write_config

DATA = ROOT / "tests/data"
WEIGHTS = np.arange(12, dtype="f").reshape(4, 3)
X = np.float32([[1, 2, 3, 4]])
FILES = {
    "onnx": ["linear.onnx"],
    "onnx_external": ["external.onnx", "external.onnx_data"],
    "ir": ["linear.xml", "linear.bin"],
    "tensorflow": ["linear.pb"],
    "tflite": ["linear.tflite"],
    "paddle": ["linear.pdmodel", "linear.pdiparams"],
}
NAMES = [*FILES, *(f"{name}-folder" for name in FILES), "saved_model", "flat", "mapped", "onnx_external-openvino"]
FLOWERS, SPECIES = load_iris(return_X_y=True)
ESTIMATORS = {
    "forest": RandomForestClassifier(5, random_state=0).fit(FLOWERS, SPECIES),
    "named": LogisticRegression(max_iter=500).fit(FLOWERS, np.array(["a b", "c", "d"])[SPECIES]),
    "regression": LinearRegression().fit(FLOWERS, SPECIES),
}


def accumulator(path):
    """Adds its input to a variable, which would carry from one request to the next."""
    x = ops.parameter([1, 4], np.float32, name="x")
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = x.get_partial_shape(), ov.Type.f32, "total"
    variable = ov.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 4), "f")), variable), x)
    return models.save_ir(path, ov.Model([ops.result(total)], [ops.assign(total, variable)], [x]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    shutil.copytree(DATA, folder / "files")
    shutil.copytree(DATA / "saved_model", folder / "saved_model/1")
    graph = [("MatMul", "x w", "p"), ("Add", "p one", "y")], {"x": ("FP32", [None, 4])}, {"y": ("FP32", [None, 3])}
    constants = {"w": WEIGHTS, "one": np.float32(1)}
    models.save_ir(
        folder / "files/linear.xml",
        ov.Core().read_model(models.save_onnx(folder / "files/linear.onnx", *graph, constants)),
    )
    external = {"save_as_external_data": True, "location": "external.onnx_data", "size_threshold": 0}
    models.save_onnx(folder / "files/external.onnx", *graph, constants, **external)
    for target, kind in [*((f"{name}/3", name) for name in FILES), ("flat", "ir")]:
        (folder / target).mkdir(parents=True)
        for name in FILES[kind]:
            shutil.copy(folder / "files" / name, folder / target)
    for name, estimator in ESTIMATORS.items():
        (folder / f"{name}.onnx").write_bytes(to_onnx(estimator, X).SerializeToString())
    accumulator(folder / "stateful.xml")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    config = {name: {"base_path": f"files/{files[0]}"} for name, files in FILES.items()}
    config |= {f"{name}-folder": {"base_path": name} for name in FILES}
    config |= {name: {"base_path": f"{name}.onnx"} for name in ESTIMATORS}
    config |= {"saved_model": {}, "flat": {}, "stateful": {"base_path": "stateful.xml"}}
    config["mapped"] = {"base_path": "ir", "plugin_config": {"ENABLE_MMAP": True}}
    config["onnx_external-openvino"] = {"base_path": "onnx_external", "backend": "openvino"}
    path = write_config(folder / "config.json", config)
    with Server("--config_path", path, "--file_system_poll_wait_seconds", 0) as running:
        yield running


def check_linear(server, name):
    (port,) = server.get(f"/v2/models/{name}")["inputs"]
    for call in BOTH_PROTOCOLS:
        answer = call(server, name, {port["name"]: X})
        assert [y.tolist() for y in answer.values()] == [(X @ WEIGHTS + 1).tolist()], name
    return answer.version


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_the_right_answer(server, name):
    assert check_linear(server, name) == ("3" if name.endswith(("-folder", "mapped", "-openvino")) else "1")


@pytest.mark.parametrize(("name", "labels"), [("forest", "0 1 2"), ("named", "a_b c d")])
def test_a_classifiers_maps_become_a_matrix_with_labels(server, name, labels):
    answer = flat_json(server, name, {"X": np.float32(FLOWERS)})
    np.testing.assert_allclose(answer["output_probability"], ESTIMATORS[name].predict_proba(FLOWERS), atol=1e-5)
    assert answer["output_label"].astype(str).tolist() == ESTIMATORS[name].predict(FLOWERS).astype(str).tolist()
    metadata = server.get(f"/v2/models/{name}")
    assert metadata["outputs"][1] == {"name": "output_probability", "datatype": "FP32", "shape": [-1, 3]}
    assert metadata["rt_info"] == {"model_info": {"labels": labels}}


def test_top_classes_are_named_as_they_were_trained(server):
    body = {
        "inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 4], "data": FLOWERS[0].tolist()}],
        "outputs": [{"name": "output_probability", "parameters": {"classification": 1}}],
    }
    assert server.http.post("/v2/models/named/infer", json=body).json()["outputs"][0]["data"][0].endswith(":0:a b")


def test_a_regressor(server):
    (y,) = grpc_raw(server, "regression", {"X": np.float32(FLOWERS)}).values()
    np.testing.assert_allclose(y.ravel(), ESTIMATORS["regression"].predict(FLOWERS), atol=1e-5)


def test_no_state_passes_from_one_request_to_the_next(server):
    for _ in range(3):
        assert [y.tolist() for y in grpc_raw(server, "stateful", {"x": X}).values()] == [X.tolist()]


def test_running_models_do_not_depend_on_their_files(server, folder):
    originals = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    try:
        for path in originals:
            path.write_bytes(b"")
        for name in NAMES:
            check_linear(server, name)
        with open(f"/proc/{server.process.pid}/maps") as mappings:
            assert str(folder) not in mappings.read()
    finally:
        for path, content in originals.items():
            path.write_bytes(content)
