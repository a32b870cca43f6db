"""The check that each load makes against a reference."""

import json

import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import grpc_raw
from harness.server import Server, run_corkage, write_config

ROWS = ("FP32", [None, 2])
ONE = np.ones((1, 1, 1), "f")
X = {"x": np.float32([[1, 3], [2, 2]])}
# OpenVINO sums over every axis here.
SHARES = [("ReduceL1", "x", "sum", {"axes": [1]}), ("Div", "x sum", "y")]


def save(path, nodes, constants=None, port=ROWS):
    return models.save_onnx(path, nodes, {"x": port}, {"y": ("FP32", None)}, constants, opset=17)


def convolution_after(path, nodes):
    """`nodes` lead from x to `z`, which the model gives back through a convolution that changes nothing."""
    tail = [("Unsqueeze", "z second", "u"), ("Conv", "u one", "c"), ("Squeeze", "c second", "y")]
    return save(path, nodes + tail, {"second": [1], "one": ONE})


def test_a_model_that_agrees_says_how_closely(unpolled, tmp_path):
    unpolled.serve(
        onnx={"base_path": convolution_after(tmp_path / "m.onnx", [("Tanh", "x", "z")])},
        ir={"base_path": models.ir_dense(tmp_path / "m.xml")},
    )
    for name, reference in (("onnx", "ONNX Runtime's CPU provider"), ("ir", "the plain model on the CPU in FP32")):
        verification = unpolled.server.runtime(name)["verification"]
        assert verification.pop("largest_difference") < 1e-5
        assert verification == {"status": "agrees", "reference": reference, "reason": None}


def test_auto_moves_a_model_that_differs_to_onnx_runtime(unpolled, tmp_path):
    path = convolution_after(tmp_path / "m.onnx", [SHARES[0], ("Mul", "x sum", "z")])
    unpolled.serve(moved={"base_path": path})
    runtime = unpolled.server.runtime("moved")
    assert runtime["backend"] == "onnxruntime"
    assert "disagree" in runtime["backend_reason"]
    assert "'moved' goes to ONNX Runtime, because OpenVINO and ONNX Runtime's CPU provider" in unpolled.server.log
    assert grpc_raw(unpolled.server, "moved", X)["y"].tolist() == [[4, 12], [8, 8]]


def test_a_difference_warns_fails_or_goes_unseen(unpolled, tmp_path):
    forced = {"base_path": save(tmp_path / "m.onnx", SHARES), "backend": "openvino"}
    unpolled.serve(warn=forced, strict=forced | {"verify": "strict"}, off=forced | {"verify": "off"})
    server = unpolled.server
    assert [server.states(name)[1] for name in ("warn", "strict", "off")] == ["AVAILABLE", "LOADING", "AVAILABLE"]
    assert server.runtime("warn")["verification"]["status"] == "differs"
    for text in (server.log, server.failure("warn"), server.runtime("warn")["warnings"][0]):
        assert "its answers may be wrong: OpenVINO and ONNX Runtime's CPU provider disagree" in text
    assert "verify is strict" in server.failure("strict")
    assert (server.runtime("off")["verification"]["status"], server.failure("off")) == ("unchecked", "")

    checked = run_corkage("check", unpolled.config)
    assert checked.returncode == 1
    assert "verification: differs, since" in checked.stdout
    assert "verification: unchecked, since verify is off" in checked.stdout


def test_real_requests_find_what_made_up_ones_do_not(unpolled, tmp_path):
    nodes = [("Sub", "x far", "d"), ("Relu", "d", "r"), ("ReduceL1", "r", "s", {"axes": [1]}), ("Add", "x s", "y")]
    settings = {"base_path": save(tmp_path / "m.onnx", nodes, {"far": np.float32(1000)}), "backend": "openvino"}
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [2000] * 4}]}
    (unpolled.config.parent / "real.json").write_text(json.dumps(request))
    unpolled.serve(
        made_up=settings,
        real=settings | {"verify_inputs": ["real.json"]},
        missing=settings | {"verify_inputs": ["gone.npy"]},
    )
    verdicts = [unpolled.server.runtime(name)["verification"] for name in ("made_up", "real")]
    assert [each["status"] for each in verdicts] == ["agrees", "differs"]
    assert "real.json" in verdicts[1]["reason"]
    assert all(word in unpolled.server.failure("missing") for word in ("verify_inputs", "gone.npy"))


@pytest.mark.parametrize("backend", ["auto", "openvino"])
def test_rows_that_depend_on_their_neighbours_are_found(unpolled, tmp_path, backend):
    mixing = save(tmp_path / "mixing.onnx", [("Softmax", "x", "y", {"axis": 0})])
    apart = save(tmp_path / "apart.onnx", [("Softmax", "x", "y", {"axis": 1})])
    settings = {"backend": backend, "dynamic_batching": {}, "verify": "strict"}
    unpolled.serve(mixing=settings | {"base_path": mixing}, apart=settings | {"base_path": apart})
    assert "a row's answer depends on its neighbours" in unpolled.server.failure("mixing")
    assert unpolled.server.runtime("apart")["verification"]["status"] == "agrees"


@pytest.mark.parametrize(
    ("nodes", "port", "reason"),
    [
        ([("RandomUniformLike", "x", "r"), ("Add", "x r", "y")], ROWS, "random operators"),
        ([("Reshape", "x odd", "y")], ("FP32", [1, None]), "no made-up input suits the model"),
        ([("Relu", "x", "r"), ("Cast", "r", "y", {"to": 1})], ("BF16", [None, 2]), "the reference refuses the model"),
    ],
)
def test_a_model_that_cannot_be_checked_says_so_and_serves(unpolled, tmp_path, nodes, port, reason):
    path = save(tmp_path / "m.onnx", nodes, {"odd": [1, 1009]}, port)
    unpolled.serve(m={"base_path": path, "backend": "openvino", "verify": "strict"}).raise_for_status()
    verification = unpolled.server.runtime("m")["verification"]
    assert verification["status"] == "unchecked", verification
    assert reason in verification["reason"]


def test_a_crash_on_made_up_inputs_harms_nothing(unpolled, tmp_path):
    """The warm-up sends ones, and the made-up inputs also hold the zero that ends a process here."""
    nodes = [("Abs", "x", "a"), ("Div", "six a", "q"), ("Cast", "q", "y", {"to": 1})]
    path = save(tmp_path / "m.onnx", nodes, {"six": np.int32(6)}, ("INT32", [None]))
    unpolled.serve(m={"base_path": path, "backend": "openvino"}).raise_for_status()
    assert "the process that ran the reference ended" in unpolled.server.runtime("m")["verification"]["reason"]
    assert grpc_raw(unpolled.server, "m", {"x": np.int32([2])})["y"].tolist() == [3]


def test_a_verdict_is_kept_until_the_files_or_settings_change(tmp_path):
    path = convolution_after(tmp_path / "m.onnx", [("Tanh", "x", "z")])
    config = write_config(tmp_path / "config.json", {"m": {"base_path": path}})
    flags = ["--config_path", config, "--cache_dir", tmp_path / "cache", "--file_system_poll_wait_seconds", 0]
    with Server(*flags) as server:
        # The process that verified has been freed.
        assert server.children() == []
    (kept,) = (tmp_path / "cache/verdicts").iterdir()
    kept.write_text(json.dumps(json.loads(kept.read_text()) | {"reason": "from the cache"}))
    with Server(*flags) as server:
        assert server.runtime("m")["verification"]["reason"] == "from the cache"
        for settings, nodes in (({"batch_size": 2}, [("Tanh", "x", "z")]), ({}, [("Sigmoid", "x", "z")])):
            write_config(config, {"m": {"base_path": convolution_after(path, nodes)} | settings})
            server.reload().raise_for_status()
            assert server.runtime("m")["verification"]["reason"] is None


def test_workers_serve_on_the_engine_that_was_verified(tmp_path):
    """At this size, the engine that is quickest depends on how many cores a process has."""
    path = models.dense(tmp_path / "m.onnx", width=600)
    with Server("--model_name", "m", "--model_path", path, "--workers", 2) as server:
        runtime = server.runtime("m")
        assert (runtime["backend"], runtime["verification"]["status"]) in (
            ("openvino", "agrees"),
            ("onnxruntime", "unchecked"),
        )
        assert f"Serving 'm' version 1 with {server.get('/v2/models/m')['platform']}" in server.log


@pytest.mark.slow
def test_the_precision_is_the_owners_choice(tmp_path):
    quickest = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
    quickest = {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}[quickest]
    plain = models.ir_dense(tmp_path / "plain.xml")
    ov.save_model(ov.Core().read_model(plain), tmp_path / "compressed.xml", compress_to_fp16=True)
    config = {
        name: {"base_path": f"{name.rstrip('2')}.xml", "target_device": "CPU"}
        for name in ("plain", "plain2", "compressed")
    }
    for flags, precision in (([], "FP32"), (["--fast_precision"], quickest)):
        with Server("--config_path", write_config(tmp_path / "config.json", config), *flags) as server:
            assert [server.runtime(name)["precision"] for name in config] == [precision, precision, quickest]
            assert {server.runtime(name)["verification"]["status"] for name in config} == {"agrees"}
            assert f"Serving 'plain' version 1 with OpenVINO on CPU in {precision}" in server.log
            assert server.log.count("start with --fast_precision") == (precision != quickest)
