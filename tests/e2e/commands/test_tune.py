import json

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw
from harness.server import ROOT, Server, run_corkage

ROWS = ("FP32", [None, 4])


def tune(*arguments, **options):
    result = run_corkage("tune", *arguments, "--seconds", 0.02, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_it_tries_engines_streams_and_batches_and_writes_a_config_that_serves(tmp_path):
    models.dense(tmp_path / "models/dense.onnx")
    np.save(tmp_path / "sample.npy", x := np.ones((1, 64), "f"))
    flags = ["models/dense.onnx", "sample.npy", "--plugin_config", '{"INFERENCE_PRECISION_HINT": "f32"}']
    report = tune(*flags, "--write", "config.json", cwd=tmp_path)
    tried = [trial["settings"] for trial in report["trials"] if trial["measured"]]
    assert {each.get("backend") for each in tried} == {None, "openvino", "onnxruntime"}
    assert any("dynamic_batching" in each for each in tried)
    (entry,) = json.loads((tmp_path / "config.json").read_text())["model_config_list"]
    assert entry["config"] == report["config"] | {"base_path": "models/dense.onnx"}
    assert entry["config"]["plugin_config"]["INFERENCE_PRECISION_HINT"] == "f32"
    with Server("--config_path", tmp_path / "config.json") as server:
        np.testing.assert_allclose(grpc_raw(server, "dense", {"x": x})["y"], models.dense_answer(x), atol=1e-4)
    assert "already lists" in run_corkage("tune", *flags, "--write", "config.json", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([("ReduceMean", "x first", "mean"), ("Add", "x mean", "y")], "not independent"),
        ([("CumSum", "x axis", "y")], "not independent"),
        ([("Sub", "x x", "y")], "same answer"),
    ],
)
def test_batching_is_not_advised_unless_rows_were_seen_to_be_independent(tmp_path, nodes, reason):
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": ROWS}, {"y": ROWS}, {"first": [0], "axis": 0})
    report = tune(path)
    assert reason in report["why_not_batching"]
    assert not any("dynamic_batching" in trial["settings"] for trial in report["trials"])


def test_an_engine_that_answers_differently_is_ruled_out(tmp_path):
    """OpenVINO's ReduceL1 of this opset sums over every axis."""
    nodes = [("ReduceL1", "x", "sum", {"axes": [1]}), ("Div", "x sum", "y")]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": ROWS}, {"y": ROWS}, opset=17)
    np.save(tmp_path / "sample.npy", np.arange(8, dtype="f").reshape(2, 4))
    report = tune(path, tmp_path / "sample.npy")
    objections = {trial["settings"].get("backend"): trial["objection"] for trial in report["trials"]}
    assert objections.pop("openvino").startswith("other answers: y differs")
    assert objections == {None: None, "onnxruntime": None}


@pytest.mark.slow
def test_a_fixed_batch_is_opened(tmp_path):
    trials = tune(models.ir_copy(tmp_path / "m.xml", [1, 4]))["trials"]
    assert any(trial["settings"].get("batch_size") == -1 and not trial["objection"] for trial in trials)
    assert tune(tmp_path / "m.xml", "--batch_size", 2)["config"]["batch_size"] == "2"


def test_the_table_and_a_budget_that_nothing_meets():
    result = run_corkage("tune", ROOT / "examples/iris.onnx", "--seconds", 0.02, "--latency_ms", 1e-6)
    assert (result.returncode, result.stderr) == (1, "corkage: no settings meet the latency budget\n")
    assert "as given" in result.stdout
    assert "only a model file" in run_corkage("tune", ROOT / "examples/streaming/model.py").stderr
