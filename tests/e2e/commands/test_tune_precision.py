"""`corkage tune` with an accuracy, with tasks, and with the entries of a config file."""

import json
import os
import socket

import numpy as np
import pytest

from harness import live_checks, models
from harness.handlers import handler
from harness.live_checks import normalised_dense, usual_rows
from harness.server import Server, run_corkage, write_config
from harness.text_models import TextModel

QUICKLY = ["--seconds", 0.02, "--workers", 1, "--grpc_transport", "grpcio"]
ONE_PLACEMENT = ["--backend", "openvino", "--plugin_config", '{"NUM_STREAMS": 1}']


def run_tune(folder, *arguments):
    return run_corkage("tune", *arguments, *QUICKLY, cwd=folder, env=os.environ | live_checks.environment(folder))


def tune(folder, *arguments):
    result = run_tune(folder, *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def samples(folder, count, shape=(1, 1, 64)):
    (folder / "samples").mkdir(exist_ok=True)
    for index, row in enumerate(usual_rows(count)):
        np.save(folder / f"samples/{index}.npy", row.reshape(shape))
    return "samples"


@pytest.mark.slow
def test_the_servers_own_ladder_chooses_the_precision_and_the_server_starts_with_its_result(tmp_path):
    (tmp_path / "served").mkdir()
    arguments = [normalised_dense(tmp_path / "m.onnx"), samples(tmp_path, 100), "--write", "served/config.json"]
    shown = run_tune(tmp_path, *arguments, "--accuracy", '{"cosine": 0.99}', *ONE_PLACEMENT).stdout
    assert "\nPrecision: static INT8, 3.0 times as fast as FP32, with a cosine of at least 0.99" in shown
    (entry,) = json.loads((tmp_path / "served/config.json").read_text())["model_config_list"]
    written = [entry["config"][key] for key in ("base_path", "verify_inputs", "accuracy")]
    assert written == ["../m.onnx", ["../samples"], {"cosine": 0.99}]
    with Server("--config_path", tmp_path / "served/config.json", env=live_checks.environment(tmp_path)) as server:
        assert server.runtime("m")["accuracy"]["chosen"] == "static INT8"


def test_an_entry_keeps_its_settings_and_its_place_in_the_file(tmp_path):
    own = {"base_path": "m.onnx", "backend": "onnxruntime", "load": "on_demand", "scale": None}
    own |= {"verify_inputs": [samples(tmp_path, 3, (1, 64))], "dynamic_batching": {"max_batch_size": 3}}
    config = write_config(tmp_path / "config.json", {"m": own, "other": {"base_path": "absent"}})
    models.dense(tmp_path / "m.onnx")
    rest = config.read_text().partition('"other"')[2]
    report = tune(tmp_path, "m", "--config_path", config, "--write", config, "--nireq", 2)
    assert {trial["settings"].get("backend") for trial in report["trials"]} == {None, "onnxruntime"}
    assert not any(trial["objection"] or "dynamic_batching" in trial["settings"] for trial in report["trials"])
    tuned = json.loads(config.read_text())["model_config_list"][0]["config"]
    assert tuned.items() >= (own | {"name": "m", "nireq": 2}).items() and config.read_text().endswith(rest)
    np.save(tmp_path / "samples/wide.npy", np.ones((1, 65), "f"))
    assert "wide.npy" in run_tune(tmp_path, "m", "--config_path", config).stderr


@pytest.mark.parametrize(("ranks", "stated"), [(False, {"cosine": 0.99}), (True, {"difference": 0.05})])
def test_a_task_needs_no_samples_and_takes_texts(tmp_path, ranks, stated):
    model = TextModel(tmp_path / "task", ranks=ranks)
    (tmp_path / "body.json").write_text('{"query": ["salt"], "documents": ["red wine", "a ship"]}')
    texts = ["--text", "red wine", "body.json"] if ranks else ["--pooling", "MEAN", "--truncate"]
    report = tune(tmp_path, model.folder, "--quantize", "--num_streams", 1, *texts)
    assert (report["config"]["accuracy"], report["trials"][0]["objection"]) == (stated, None)
    assert report["trials"][0]["accuracy"]["samples"] > 50


@pytest.mark.slow
def test_nncf_sends_and_stores_no_telemetry(tmp_path, monkeypatch):
    for name in ("OPENVINO_TELEMETRY_OPTOUT", "DO_NOT_TRACK", "CI", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    flags = [models.dense(tmp_path / "m.onnx"), samples(tmp_path, 40, (1, 64)), "--dynamic_batching", "{}"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        report = tune(tmp_path, *flags, "--accuracy", '{"cosine": 0.9}', *ONE_PLACEMENT)
        assert report["trials"][0]["accuracy"]["chosen"] == "static INT8"
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert not (home / "intel").exists()


@pytest.mark.slow
def test_what_quantize_refuses(tmp_path):
    def refusal(*arguments):
        result = run_tune(tmp_path, *arguments, "--quantize")
        assert result.returncode
        return result.stderr.splitlines()[-1]

    assert "accuracy needs verify_inputs" in refusal(normalised_dense(tmp_path / "m.onnx"))
    assert "as in --accuracy" in refusal(normalised_dense(tmp_path / "plain.onnx", "y"), samples(tmp_path, 4))
    assert "takes a model file" in refusal(handler(tmp_path / "code.py", "pass"))
