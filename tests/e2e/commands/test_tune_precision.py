"""`corkage tune` with INT8 and BF16."""

import json
import socket
import subprocess

import cv2
import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import grpc_raw, strings
from harness.handlers import handler
from harness.server import CORKAGE, Server, run_corkage, wait_until

QUICKLY = ["--seconds", 0.02, "--json", "--workers", 1, "--grpc_transport", "grpcio", "--backend", "openvino"]
QUICKLY += ["--plugin_config", '{"NUM_STREAMS": 1}']
COLOURS = ["red", "green", "blue"]


def tune(folder, *arguments):
    result = run_corkage("tune", *arguments, *QUICKLY, cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def int8_trial(report):
    return next(trial for trial in report["trials"] if "base_path" in trial["settings"])


def rows(folder, count, scale=lambda index: 1):
    for index in range(count):
        np.save(folder / f"{index}.npy", np.random.default_rng(index).random((1, 64), "f") * scale(index))
    return [f"{index}.npy" for index in range(count)]


def dense(path, output):
    port, nodes = ("FP32", [None, 64]), [("MatMul", "x weights", output)]
    return models.save_onnx(path, nodes, {"x": port}, {output: port}, {"weights": models.dense_weights(0, 64)})


@pytest.mark.slow
def test_int8_is_calibrated_through_the_preprocessing_and_serves_beside_the_config(tmp_path):
    nodes = [("Conv", "x kernel", "planes"), ("GlobalAveragePool", "planes", "means"), ("Flatten", "means", "y")]
    ports = {"x": ("FP32", [1, 3, 8, 8])}, {"y": ("FP32", [1, 3])}
    kernel = np.eye(3, dtype="f")[..., None, None]
    path = models.save_onnx(tmp_path / "colour/model.onnx", nodes, *ports, {"kernel": kernel})
    path.with_name("labels.txt").write_text("\n".join(COLOURS))
    original = path.read_bytes()
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, 100, (16, 24, 3), np.uint8)
        pixels[..., index % 3] += 150
        cv2.imwrite(tmp_path / f"{index}.png", pixels)
    (tmp_path / "served").mkdir()
    flags = ["colour", *(f"{index}.png" for index in range(6)), "--quantize", "--write", "served/config.json"]
    flags += ["--layout", "NHWC:NCHW", "--scale", 255, "--resize", "letterbox", "--shape", "(1,12,12,3)"]

    report = tune(tmp_path, *flags)
    trial = int8_trial(report)
    letterbox, y = trial["agreement"]
    assert (trial["objection"], letterbox["largest_difference"], y["top_class_kept"], y["rows"]) == (None, 0, 3, 3)
    assert 0 < y["largest_difference"] < 0.03
    assert report["quantized_model"] == trial["settings"]["base_path"] == str(tmp_path / "served/colour-int8")
    assert (path.read_bytes(), sorted(each.name for each in path.parent.iterdir())) == (
        original,
        ["labels.txt", "model.onnx"],
    )
    assert "FakeQuantize" in (tmp_path / "served/colour-int8/model.xml").read_text()

    config = json.loads((tmp_path / "served/config.json").read_text())
    assert config["model_config_list"][0]["config"]["base_path"] in ("../colour", "colour-int8")
    config["model_config_list"][0]["config"]["base_path"] = "colour-int8"
    (tmp_path / "served/config.json").write_text(json.dumps(config))
    with Server("--config_path", tmp_path / "served/config.json") as server:
        assert server.runtime("colour")["labels"] == COLOURS
        images = [strings((tmp_path / f"{index}.png").read_bytes()) for index in range(3)]
        assert {grpc_raw(server, "colour", {"x": image})["y"].argmax() for image in images} == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "is_kept"),
    [
        (lambda index: 1, True),
        # Every other sample lies far outside the ranges of the rest.
        (lambda index: 1 + 50 * (index % 2) * (np.arange(64) < 8), False),
    ],
)
def test_int8_is_judged_on_samples_that_calibration_has_not_seen(tmp_path, scale, is_kept):
    report = tune(tmp_path, dense(tmp_path / "m.onnx", "embedding"), *rows(tmp_path, 8, scale), "--quantize")
    trial = int8_trial(report)
    assert trial["measured"]
    assert (trial["agreement"][0]["lowest_cosine"] > 0.99, trial["objection"] is None) == (is_kept, is_kept)
    assert (tmp_path / "m-int8").exists() == bool(report["quantized_model"]) == is_kept
    assert is_kept or report["config"]["base_path"].endswith("m.onnx")


@pytest.mark.slow
def test_nncf_sends_and_stores_no_telemetry(tmp_path, monkeypatch):
    for name in ("OPENVINO_TELEMETRY_OPTOUT", "DO_NOT_TRACK", "CI", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert tune(tmp_path, dense(tmp_path / "m.onnx", "embedding"), *rows(tmp_path, 4), "--quantize")
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert not (home / "intel").exists()


@pytest.mark.slow
def test_an_unjudged_copy_is_removed_when_the_command_is_terminated(tmp_path):
    arguments = [dense(tmp_path / "m.onnx", "embedding"), *rows(tmp_path, 4), "--quantize", "--seconds", "60"]
    with subprocess.Popen([*CORKAGE, "tune", *arguments], cwd=tmp_path) as tuning:
        try:
            wait_until((tmp_path / "m-int8/model.xml").exists)
        finally:
            tuning.terminate()
    assert (tuning.returncode, (tmp_path / "m-int8").exists()) == (130, False)


@pytest.mark.slow
def test_what_quantize_refuses(tmp_path):
    def refusal(*arguments, folder=tmp_path):
        result = run_corkage("tune", *arguments, "--quantize", cwd=folder)
        assert result.returncode and not [*tmp_path.rglob("*-int8")][bool(existing) :]
        return result.stderr.splitlines()[-1]

    model, files, existing = dense(tmp_path / "own/m.onnx", "y"), rows(tmp_path, 3), None
    assert "made-up inputs" in refusal(model)
    assert "at least 4 different requests" in refusal(model, *files, *files)
    assert "takes a model file" in refusal(handler(tmp_path / "code.py", "pass"), *files)
    assert "within the model's own folder" in refusal(".", "../0.npy", folder=model.parent)
    assert "none of its operations" in refusal(models.identity(tmp_path / "plain.onnx"), *rows(tmp_path, 4))
    (existing := tmp_path / "m-int8").mkdir()
    assert "exists already" in refusal(model, *files)
    assert existing.is_dir()


def test_bf16_is_measured_where_the_processor_has_it_but_advised_only_within_the_tolerance(tmp_path):
    report = tune(tmp_path, dense(tmp_path / "m.onnx", "y"), *rows(tmp_path, 1), "--tolerance", 1e-5)
    trials = [trial for trial in report["trials"] if "bf16" in trial["settings"].get("plugin_config", {}).values()]
    assert len(trials) == ("BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    assert all(trial["measured"] and trial["objection"].startswith("other answers") for trial in trials)
    assert "bf16" not in report["config"]["plugin_config"].values()
