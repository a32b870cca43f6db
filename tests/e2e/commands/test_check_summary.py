"""What `corkage check` tells someone who comes from OVMS or Triton, and that a server then does just that."""

import re
import shutil

import numpy as np
import pytest

from corkage.engines.openvino.precision import default_precision
from corkage.tools.checking.differences import FROM_OVMS, FROM_TRITON
from harness import models
from harness.handlers import graph, handler, python_node
from harness.server import ROOT, Server, run_corkage, write_config


def checked(*arguments):
    """The exit code, and the items under each heading of the summary."""
    result = run_corkage("check", *arguments)
    assert result.stderr == ""
    text = f"\n\n{result.stdout}".split("\n\n")[-2].replace("\n    ", " ")
    sections = re.findall(r"(?m)^(\S.*)((?:\n  .*)*)", text)
    return result.returncode, {heading: items.split("\n  ")[1:] for heading, items in sections}


def by_area(items, differences):
    areas = {each.text: each.area for each in differences}
    return {areas[text]: names for names, _, text in (item.partition(": ") for item in items)}


def convolution(path):
    ports = {"x": ("FP32", [1, 1, 2])}, {"y": ("FP32", [1, 1, 2])}
    return models.save_onnx(path, [("Conv", "x w", "y")], *ports, {"w": np.ones((1, 1, 1), "f")})


def test_an_ovms_repository(tmp_path):
    models.sum_and_difference(tmp_path / "pair/1/model.onnx")
    models.adder(tmp_path / "rolled/1/model.onnx")
    (tmp_path / "rolled/2").mkdir()
    (tmp_path / "rolled/2/model.onnx").write_text("cut off")
    models.ir_copy(tmp_path / "picture/model.xml", [1, 8, 8, 3], layout="NHWC")
    models.ir_copy(tmp_path / "ids/3/model.xml", [1, 4], np.int64)
    (tmp_path / "ids/config.pbtxt").write_text('name: "ids"')
    shutil.copytree(ROOT / "tests/data/saved_model", tmp_path / "saved/1")
    handler(tmp_path / "python/h.py", "return [Tensor('y', inputs[0])]")
    graph(tmp_path / "python", "x", "y", python_node("h", "IN:x", "OUT:y"))
    graph(tmp_path / "faces", "x", "y", 'node { calculator: "ImageToTensorCalculator" }')
    config = {name: {} for name in ("pair", "rolled", "picture", "saved", "python", "faces")}
    config |= {"ids": {"shape": "auto"}, "odd": {"base_path": "pair", "shape": "(1,x)"}}
    path = write_config(tmp_path / "config.json", config)

    code, sections = checked(tmp_path)
    assert code == 1
    assert sections["Will serve: 6"] == ["pair, rolled (version 1), picture, saved, python, ids (version 3)"]
    reasons = dict(item.split(": ", 1) for item in sections["Will not serve: 3"])
    assert "expected each size" in reasons["odd"]
    assert "model.onnx" in reasons["rolled, version 2"]
    assert "'ImageToTensorCalculator' is not supported" in reasons["faces"]
    differences = by_area(sections["Differs from OVMS for these models:"], FROM_OVMS)
    assert bool(differences.pop("Precision", None)) == (default_precision("CPU") != "FP32")
    assert differences == {
        "Small or integer ONNX models": "pair, rolled",
        "Large integers, NaN and empty tensors on OpenVINO": "ids",
        "Requested outputs": "pair",
        "Images": "picture",
        "`auto` shapes": "ids",
        "`signature_name`": "saved",
        "`config.pbtxt`": "ids",
        "A folder with no versions but a model in it": "picture",
        **dict.fromkeys(["Python nodes", "A handler's exception", "A graph's metadata"], "python"),
    }
    with Server("--config_path", path) as server:
        assert [name for name in config if "AVAILABLE" not in server.states(name).values()] == ["faces", "odd"]


@pytest.mark.real_start
def test_a_triton_repository(tmp_path):
    files = {
        "plain": 'platform: "onnxruntime_onnx" instance_group [{ count: 2 kind: KIND_GPU }]',
        "stateful": 'sequence_batching { } input [{ name: "x" dims: [1, 4] reshape { shape: [4] } }]',
        "pair": 'output [{ name: "sum" data_type: TYPE_FP32 }]',
        "conv": 'output [{ name: "y" }]',
        "chain": 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "plain" }] }',
        "tokeniser": 'backend: "python"',
        "rt": 'platform: "tensorrt_plan"',
    }
    for name, text in files.items():
        (tmp_path / name / ("" if name == "chain" else "1")).mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(text)
    for name, build in {"plain": models.adder, "stateful": models.adder, "conv": convolution}.items():
        build(tmp_path / name / "1/model.onnx")
    models.sum_and_difference(tmp_path / "pair/1/model.onnx")
    (tmp_path / "tokeniser/1/model.py").write_text("import triton_python_backend_utils\nclass TritonPythonModel: ...")
    models.adder(tmp_path / "tokeniser/1/model.onnx")
    (tmp_path / "rt/1/model.plan").touch()

    code, sections = checked(tmp_path)
    assert (code, sections["Will serve: 4"]) == (1, ["conv, pair, plain, stateful"])
    reasons = dict(item.split(": ", 1) for item in sections["Will not serve: 3"])
    assert "write its steps as a pipeline" in reasons["chain"]
    assert "written for Triton's Python backend" in reasons["tokeniser"]
    assert "is a TensorRT engine" in reasons["rt"]
    assert by_area(sections["Differs from Triton for these models:"], FROM_TRITON) == {
        "Larger ONNX models": "conv",
        "`sequence_batching`": "stateful",
        "`reshape`": "stateful",
        "`instance_group`": "plain",
        "Outputs that `config.pbtxt` leaves out": "pair",
    }
    with Server("--model_repository_path", tmp_path) as server:
        assert server.get("/v1/models")["models"] == ["conv", "pair", "plain", "stateful"]


@pytest.mark.parametrize("path", ["m", "m/1/m.onnx", "m/config.pbtxt", "--model_repository_path"])
def test_one_model_may_be_named_by_its_folder_or_its_file(tmp_path, path):
    models.adder(tmp_path / "m/1/m.onnx")
    if "pbtxt" in path:
        (tmp_path / path).write_text('name: "m"')
    code, sections = checked(*[path, tmp_path] if path[0] == "-" else [tmp_path / path])
    assert (code, sections["Will serve: 1"]) == (0, ["m"])


def test_a_repository_is_not_taken_for_one_model(tmp_path):
    for name in ("2024", "resnet"):
        models.adder(tmp_path / name / "1/model.onnx")
    for stray in ("model.py", "config_all.json"):
        (tmp_path / stray).write_text("raise SystemExit")
    assert checked(tmp_path)[1]["Will serve: 2"] == ["2024, resnet"]
    assert "if config_all.json is one, check that file" in run_corkage("check", tmp_path, "--no_load").stdout


def test_a_file_that_stops_the_server_and_a_folder_with_nothing(tmp_path):
    result = run_corkage("check", tmp_path)
    assert (result.returncode, "holds no config.json and no model" in result.stdout) == (1, True)
    path = models.adder(tmp_path / "m.onnx")
    config = {"good": {"base_path": path, "backend": "onnxruntime"}, "state": {"base_path": path, "stateful": True}}
    code, sections = checked(write_config(tmp_path / "config.json", config))
    assert (code, next(iter(sections)).startswith("The server will not start until")) == (1, True)
    assert "stateful sequences are not supported" in sections["Will not serve: 1"][0]
    assert "Differs from OVMS for these models: nothing" in sections


def test_the_migration_page_has_each_difference():
    page = (ROOT / "docs/reference/ovms-and-triton.md").read_text()
    assert [each.area for each in (*FROM_OVMS, *FROM_TRITON) if f"\n| {each.area} |" not in page] == []
