import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from corkage.devices.cpu_budget import usable_cores
from harness import models
from harness.calls import grpc_raw
from harness.handlers import converter, graph, handler, model_node, python_node
from harness.server import ROOT, Server, run_corkage, write_config

ROWS, SEQUENCES = ("FP32", [None, 4]), ("FP32", [None, None])
# With both flags given, no server has to be started.
IN_PROCESS = ["--workers", 1, "--grpc_transport", "grpcio"]
ONE_PLACEMENT = ["--plugin_config", '{"NUM_STREAMS": 1}', *IN_PROCESS]


def tune(*arguments, **options):
    result = run_corkage("tune", *arguments, "--seconds", 0.02, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_it_tries_engines_streams_and_batches_and_writes_a_config_that_serves(tmp_path):
    models.dense(tmp_path / "models/dense.onnx")
    np.save(tmp_path / "sample.npy", x := np.ones((1, 64), "f"))
    flags = ["models/dense.onnx", "sample.npy", "--plugin_config", '{"INFERENCE_PRECISION_HINT": "f32"}']
    flags += IN_PROCESS
    report = tune(*flags, "--write", "config.json", cwd=tmp_path)
    tried = [trial["settings"] for trial in report["trials"] if trial["measured"]]
    assert {each.get("backend") for each in tried} == {None, "openvino", "onnxruntime"}
    assert any("dynamic_batching" in each for each in tried)
    (entry,) = json.loads((tmp_path / "config.json").read_text())["model_config_list"]
    assert entry["config"] == report["config"] | {"base_path": "models/dense.onnx"}
    assert entry["config"]["plugin_config"]["INFERENCE_PRECISION_HINT"] == "f32"
    with Server("--config_path", tmp_path / "config.json") as server:
        np.testing.assert_allclose(grpc_raw(server, "dense", {"x": x})["y"], models.dense_answer(x), atol=1e-4)
    printed = run_corkage("tune", *flags, "--seconds", 0.01, "--write", "/dev/stdout", cwd=tmp_path).stdout
    (entry,) = json.loads(printed[printed.rindex('{\n  "model_config_list"') :])["model_config_list"]
    assert (entry["config"]["base_path"], printed.count('"model_config_list"')) == (str(tmp_path / flags[0]), 2)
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
    report = tune(path, "--backend", "onnxruntime", *ONE_PLACEMENT)
    assert reason in report["why_not_batching"]
    assert not any("dynamic_batching" in trial["settings"] for trial in report["trials"])


def test_an_engine_that_answers_differently_is_ruled_out(tmp_path):
    """OpenVINO's ReduceL1 of this opset sums over every axis."""
    nodes = [("ReduceL1", "x", "sum", {"axes": [1]}), ("Div", "x sum", "y")]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": ROWS}, {"y": ROWS}, opset=17)
    np.save(tmp_path / "sample.npy", np.arange(8, dtype="f").reshape(2, 4))
    report = tune(path, tmp_path / "sample.npy", *ONE_PLACEMENT)
    objections = {trial["settings"].get("backend"): trial["objection"] for trial in report["trials"]}
    assert "disagree" in objections.pop("openvino")
    assert objections == {None: None, "onnxruntime": None}


@pytest.mark.slow
def test_a_fixed_batch_is_opened(tmp_path):
    trials = tune(models.ir_copy(tmp_path / "m.xml", [1, 4]), *ONE_PLACEMENT)["trials"]
    assert any(trial["settings"].get("batch_size") == -1 and not trial["objection"] for trial in trials)
    assert tune(tmp_path / "m.xml", "--batch_size", 2, *ONE_PLACEMENT)["config"]["batch_size"] == "2"


def test_the_table_and_a_budget_that_nothing_meets():
    result = run_corkage("tune", ROOT / "examples/iris.onnx", "--seconds", 0.02, "--latency_ms", 1e-6, *ONE_PLACEMENT)
    *progress, last = result.stderr.splitlines()
    assert (result.returncode, last) == (1, "corkage: no settings meet the latency budget")
    assert progress[1].startswith("Tried as given: ")
    assert "as given" in result.stdout


def test_it_offers_the_best_for_rate_and_for_latency_and_plots_them(tmp_path):
    flags = ["--backend", "onnxruntime", "--seconds", 0.02, "--plot", tmp_path / "plot.svg", *ONE_PLACEMENT]
    shown = run_corkage("tune", ROOT / "examples/iris.onnx", *flags, "--model_name", "<iris>").stdout
    assert all(f"\n{title}: " in shown for title in ("Best for latency", "Best for rate", "Advised"))
    assert "requests/s\n" in shown.partition("  p99 ms\n")[2]
    texts = [each.text for each in ElementTree.parse(tmp_path / "plot.svg").findall("{*}text")]
    assert {"<iris>, p99", "a as given", "b onnxruntime on CPU"} <= {*texts}


@pytest.mark.slow
def test_the_best_are_tried_in_servers_with_each_transport_and_count_of_workers():
    report = tune(ROOT / "examples/iris.onnx", "--backend", "onnxruntime", "--latency_ms", 10_000)
    served = [trial for trial in report["trials"] if trial["flags"]]
    assert [trial["objection"] for trial in served] == [None] * len(served)
    tried = {(trial["flags"]["workers"], trial["flags"]["grpc_transport"]) for trial in served}
    assert {(workers, each) for workers in (1, min(usable_cores(), 8)) for each in ("grpcio", "h2")} <= tried
    assert any(report["measured"] in trial["loads"] for trial in served)
    assert (report["best_for_rate"], report["best_for_latency"]) == (None, None)


def sequences(folder):
    for length in (3, 9, 5):
        np.save(folder / f"{length}.npy", np.arange(1, length + 1, dtype="f")[None])
    return sorted(folder.glob("*.npy"))


def test_padding_is_tried_for_samples_of_different_lengths(tmp_path):
    nodes = [("Sqrt", "x", "y"), ("ReduceSum", "x axes", "total")]
    outputs = {"y": SEQUENCES, "total": ("FP32", [None, 1])}
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": SEQUENCES}, outputs, {"axes": [1]})
    trial = tune(path, *sequences(tmp_path), "--backend", "onnxruntime", *ONE_PLACEMENT)["trials"][2]
    padding = {"inputs": {"x": 0}, "trim": ["y"]}
    assert trial["settings"]["dynamic_batching"] == {"max_batch_size": 8, "max_batch_elements": 24, "padding": padding}
    assert trial["objection"] is None


def test_padding_that_changes_answers_is_not_tried(tmp_path):
    mean = "return [Tensor('y', np.asarray(inputs[0]).mean(1, keepdims=True))]"
    path = handler(tmp_path / "mean.py", mean, "declared_inputs = {'x': ('FP32', [-1, -1])}")
    report = tune(path, *sequences(tmp_path), "--instances", 1, *IN_PROCESS)
    assert report["why_not_padding"].startswith("padded with zeros, y differs")
    assert report["trials"][1]["settings"] == {"dynamic_batching": {"max_batch_size": 4}}


def test_batches_are_tried_unpadded_if_padding_fails_for_a_sample_of_middle_length(tmp_path):
    nodes = [("ReduceMean", "x axes", "y")]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": SEQUENCES}, {"y": ("FP32", [None, 1])}, {"axes": [1]})
    files = sequences(tmp_path)
    np.save(files[0], np.zeros((1, 3), "f"))
    report = tune(path, *files, "--backend", "onnxruntime", *ONE_PLACEMENT)
    assert report["why_not_padding"].startswith("it runs without padding, because it changes the answers")
    assert report["trials"][3]["settings"]["dynamic_batching"] == {"max_batch_size": 4}


def test_a_refused_sample_is_named_and_an_auto_shape_takes_any(tmp_path):
    path = models.ir_copy(tmp_path / "m.xml", [1, 4])
    np.save(tmp_path / "two.npy", np.ones((2, 4), "f"))
    assert "corkage: two.npy: Invalid input batch size" in run_corkage("tune", path, "two.npy", cwd=tmp_path).stderr
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/deep")
    flags = ["--batch_size", "auto", "--fast_decode", "--write", "link/config.json", *ONE_PLACEMENT]
    assert tune(path, "two.npy", *flags, cwd=tmp_path)["config"]["fast_decode"] is True
    assert '"base_path": "../../m.xml"' in (tmp_path / "link/config.json").read_text()


@pytest.mark.slow
def test_given_workers_are_measured_and_metrics_are_no_obstacle(tmp_path):
    listed = {"m": {"base_path": models.adder(tmp_path / "m.onnx")}}
    config = write_config(tmp_path / "config.json", listed, monitoring={"metrics": {"enable": True}})
    report = tune("m", "--config_path", config, "--workers", 2, "--grpc_transport", "h2")
    assert report["flags"] == ["--workers", "2"]


def test_a_handler_is_tried_with_more_instances_and_may_print(tmp_path):
    path = handler(tmp_path / "echo.py", "print('Called', flush=True)\nreturn [Tensor('y', inputs[0])]")
    np.save(tmp_path / "x.npy", np.ones(3))
    report = tune(path, f"x={tmp_path / 'x.npy'}", *IN_PROCESS)
    counts = [trial["settings"].get("instances", 1) for trial in report["trials"] if not trial["objection"]]
    assert (counts[0], counts[-1]) == (1, min(usable_cores(), 8))
    assert "declared_inputs" in report["why_not_batching"]


def test_answers_that_change_are_said_to_be_unchecked_and_never_batched(tmp_path):
    chance = "return [Tensor('y', np.random.random((len(np.asarray(inputs[0])), 9)))]"
    path = handler(tmp_path / "chance.py", chance, "declared_inputs = {'x': ('FP32', [-1, 4])}")
    report = tune(path, "--instances", 1, *IN_PROCESS)
    assert report["notes"] == ["Its answers change from call to call, so they were not checked."]
    assert [(trial["settings"], trial["objection"]) for trial in report["trials"]] == [({}, None)]


def test_a_handler_that_streams(tmp_path):
    (tmp_path / "count.json").write_text("[8]")
    report = tune(ROOT / "examples/streaming/model.py", tmp_path / "count.json", "--instances", 1)
    assert report["measured"]["requests_per_second"] > 0
    assert report["notes"] == ["It streams its answers, so workers and transports were not tried."]


def test_a_graph_with_the_models_of_its_subconfig(tmp_path):
    nodes = (
        python_node("double", "IN:x", "OUT:twice"),
        converter("OVMS_PY_TENSOR:twice", "OVTENSOR:tensor"),
        model_node("add", "adder", "x:tensor", "y:y"),
    )
    folder = graph(tmp_path / "graph", "OVMS_PY_TENSOR:x", "OVTENSOR:y", *nodes)
    handler(folder / "double.py", "return [Tensor('twice', np.asarray(inputs[0]) * 2)]")
    write_config(folder / "subconfig.json", {"adder": {"base_path": models.adder(tmp_path / "adder.onnx")}})
    np.save(tmp_path / "x.npy", np.ones((1, 4), "f"))
    report = tune(folder, tmp_path / "x.npy", *IN_PROCESS)
    assert [trial["objection"] for trial in report["trials"]] == [None] * len(report["trials"])
    assert report["trials"][-1]["settings"].get("instances", 1) == min(usable_cores(), 8)
    assert "tune each of them" in report["why_not_batching"]


@pytest.mark.slow
def test_a_pipeline_in_a_config_file_gets_the_servers_flags(tmp_path):
    cv2.imwrite(tmp_path / "page.png", cv2.putText(np.zeros((40, 60), np.uint8), "17", (5, 30), 0, 1, 255, 2))
    flags = [tmp_path / "page.png", "--config_path", ROOT / "examples/digits/config.json", "--workers", 1]
    trials = tune("read_digits", *flags)["trials"]
    transports = [(trial["flags"] and trial["flags"]["grpc_transport"], trial["objection"]) for trial in trials]
    assert transports == [(None, None), ("grpcio", None), ("h2", None)]
    assert "did you mean 'read_digits'" in run_corkage("tune", "read_digit", *flags).stderr
    assert run_corkage("tune", "read_digits", *flags, "--quantize").returncode == 64
