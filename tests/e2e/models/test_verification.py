"""The check that each load makes against a reference."""

import json
import re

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


def convolution_after(path, nodes, constants=None, port=ROWS):
    """`nodes` lead from x to `z`, which the model gives back through a convolution that changes nothing."""
    tail = [("Unsqueeze", "z second", "u"), ("Conv", "u one", "c"), ("Squeeze", "c second", "y")]
    return save(path, nodes + tail, {"second": [1], "one": ONE} | (constants or {}), port)


def test_a_model_agrees_only_with_another_engine(unpolled, tmp_path):
    unpolled.serve(
        onnx={"base_path": convolution_after(tmp_path / "m.onnx", [("Tanh", "x", "z")])},
        ir={"base_path": models.ir_dense(tmp_path / "m.xml")},
        small={"base_path": models.dense(tmp_path / "small.onnx"), "dynamic_batching": {}},
    )
    onnx, ir, small = (unpolled.server.runtime(name)["verification"] for name in ("onnx", "ir", "small"))
    assert max(onnx.pop("largest_difference"), ir["largest_difference"]) < 1e-5
    assert onnx == {"status": "agrees", "reference": "ONNX Runtime's CPU provider", "reason": None}
    assert (ir["status"], ir["reference"]) == ("unchecked", "the plain model on the CPU in FP32")
    assert (small["status"], small["reason"]) == ("unchecked", "ONNX Runtime's CPU provider is the reference itself")


def test_auto_moves_a_model_that_differs_to_onnx_runtime(unpolled, tmp_path):
    path = convolution_after(tmp_path / "m.onnx", [SHARES[0], ("Mul", "x sum", "z")])
    unpolled.serve(moved={"base_path": path, "dynamic_batching": {}})
    runtime = unpolled.server.runtime("moved")
    # The rows mix only in OpenVINO's wrong sum, so they may share a batch here.
    assert (runtime["backend"], runtime["warnings"]) == ("onnxruntime", [])
    assert "disagree" in runtime["backend_reason"]
    assert "'moved' goes to ONNX Runtime's CPU provider, because OpenVINO and ONNX" in unpolled.server.log
    assert grpc_raw(unpolled.server, "moved", X)["y"].tolist() == [[4, 12], [8, 8]]


def test_a_file_that_onnx_runtime_refuses_is_checked_and_served_by_the_standards_evaluator(unpolled, tmp_path):
    in_bf16 = [("Cast", "x", "narrow", {"to": 16}), ("Relu", "narrow", "r"), ("Cast", "r", "wide", {"to": 1})]
    wrong = save(tmp_path / "wrong.onnx", [*in_bf16, ("ReduceL1", "wide", "s", {"axes": [1]}), ("Mul", "x s", "y")])
    right = save(tmp_path / "right.onnx", [*in_bf16, ("Neg", "wide", "y")])
    unpolled.serve(wrong={"base_path": wrong}, right={"base_path": right}).raise_for_status()
    wrong, right = map(unpolled.server.runtime, ("wrong", "right"))
    assert (wrong["backend"], right["backend"]) == ("onnx.reference", "openvino")
    assert (right["verification"]["status"], right["verification"]["reference"]) == ("agrees", "onnx.reference")
    assert grpc_raw(unpolled.server, "wrong", X)["y"].tolist() == [[4, 12], [8, 8]]


def test_a_difference_fails_the_load_unless_the_owner_says_otherwise(unpolled, tmp_path):
    forced = {"base_path": save(tmp_path / "m.onnx", SHARES), "backend": "openvino"}
    unpolled.serve(warn=forced | {"verify": "warn"}, strict=forced, off=forced | {"verify": "off"})
    server = unpolled.server
    assert [server.states(name)[1] for name in ("warn", "strict", "off")] == ["AVAILABLE", "LOADING", "AVAILABLE"]
    assert server.runtime("warn")["verification"]["status"] == "differs"
    for text in (server.log, server.failure("warn"), server.runtime("warn")["warnings"][0]):
        assert "its answers may be wrong: OpenVINO and ONNX Runtime's CPU provider disagree" in text
    assert all(words in server.failure("strict") for words in ("disagree", "No way that the settings allow"))
    assert (server.runtime("off")["verification"]["status"], server.failure("off")) == ("unchecked", "")

    checked = run_corkage("check", unpolled.config)
    assert checked.returncode == 1
    assert "verification: differs, since" in checked.stdout
    assert "verification: unchecked, since verify is off" in checked.stdout


def test_what_served_keeps_serving_when_its_successor_differs(unpolled, tmp_path):
    forced = {"base_path": save(tmp_path / "m.onnx", [("Neg", "x", "y")]), "backend": "openvino"}
    unpolled.serve(m=forced).raise_for_status()
    save(tmp_path / "m.onnx", SHARES)
    assert unpolled.server.reload().is_error
    assert "disagree" in unpolled.server.failure("m")
    assert grpc_raw(unpolled.server, "m", X)["y"].tolist() == (-X["x"]).tolist()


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
    assert unpolled.server.runtime("made_up")["verification"]["status"] == "agrees"
    assert all(word in unpolled.server.failure("real") for word in ("disagree", "real.json"))
    assert all(word in unpolled.server.failure("missing") for word in ("verify_inputs", "gone.npy"))


@pytest.mark.parametrize(
    ("nodes", "port", "reason"),
    [
        ([("RandomUniformLike", "x", "r"), ("Add", "x r", "z")], ROWS, "random operators"),
        ([("Reshape", "x odd", "z")], ("FP32", [1, None]), "no made-up input suits the model"),
    ],
)
def test_a_model_that_cannot_be_checked_goes_to_its_reference_or_says_so(unpolled, tmp_path, nodes, port, reason):
    path = convolution_after(tmp_path / "m.onnx", nodes, {"odd": [1, 1009]}, port)
    unpolled.serve(free={"base_path": path}, fixed={"base_path": path, "backend": "openvino"}).raise_for_status()
    assert unpolled.server.runtime("free")["backend"] == "onnxruntime"
    verification = unpolled.server.runtime("fixed")["verification"]
    assert verification["status"] == "unchecked", verification
    assert reason in verification["reason"]


def test_a_verdict_is_kept_until_it_or_the_files_or_settings_change(tmp_path):
    path = convolution_after(tmp_path / "m.onnx", [("Tanh", "x", "z")])
    config = write_config(tmp_path / "config.json", {"m": {"base_path": path}})
    flags = ["--config_path", config, "--cache_dir", tmp_path / "cache", "--file_system_poll_wait_seconds", 0]
    with Server(*flags) as server:
        # The process that verified has been freed.
        assert server.children() == []
        first = server.runtime("m")["verification"]
    (kept,) = (tmp_path / "cache/verdicts").iterdir()
    written, content = kept.stat().st_ino, kept.read_text()
    with Server(*flags) as server:
        assert (server.runtime("m")["verification"], kept.stat().st_ino) == (first, written)
        assert str(first["largest_difference"])[:3] in content
        for damaged in (re.sub(r'provider",[^,]+,', 'provider",null,', content), content[:20], "", "null"):
            assert damaged != content
            write_config(config, {})
            server.reload().raise_for_status()
            kept.write_text(damaged)
            write_config(config, {"m": {"base_path": path}})
            server.reload().raise_for_status()
            assert (server.runtime("m")["verification"], kept.read_text()) == (first, content)
        for count, (settings, operator) in enumerate([({"batch_size": 2}, "Tanh"), ({}, "Sigmoid")], 2):
            write_config(config, {"m": {"base_path": convolution_after(path, [(operator, "x", "z")])} | settings})
            server.reload().raise_for_status()
            assert len(list(kept.parent.iterdir())) == count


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


def quickest_precision():
    return {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}[
        ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
    ]


def test_weights_that_are_stored_as_fp16_compute_in_fp32(unpolled, tmp_path):
    nodes = [("MatMul", "x w", "p"), ("ReduceMean", "p", "mean", {"axes": [1]}), ("Sub", "p mean", "y")]
    mixed = {"w": np.float32(np.eye(4) + 1 / 4)}
    ov.save_model(ov.Core().read_model(save(tmp_path / "m.onnx", nodes, mixed, ("FP32", [1, 4]))), tmp_path / "m.xml")
    assert 'element_type="f16"' in (tmp_path / "m.xml").read_text()
    unpolled.serve(m={"base_path": tmp_path / "m.xml"}).raise_for_status()
    assert unpolled.server.runtime("m")["precision"] == "FP32"
    years = np.float32([[2021, 2022, 2023, 2024]])
    assert grpc_raw(unpolled.server, "m", {"x": years})["y"].tolist() == [[-1.5, -0.5, 0.5, 1.5]]


@pytest.mark.slow
def test_the_precision_is_the_owners_choice(tmp_path):
    quickest, plain = quickest_precision(), models.ir_dense(tmp_path / "plain.xml")
    ov.save_model(ov.Core().read_model(plain), tmp_path / "compressed.xml", compress_to_fp16=True)
    # BF16 cannot hold a small input on top of a large number, and gives nothing back once that is taken off again.
    nodes = [("MatMul", "x w", "p"), ("Add", "p far", "q"), ("MatMul", "q apart", "z")]
    constants = {"w": np.float32([[1, 0], [0, 0.5]]), "far": np.float32(1024), "apart": np.float32([[1, -1], [-1, 1]])}
    convolution_after(tmp_path / "delicate.onnx", nodes, constants)
    config = {name: {"base_path": f"{name}.xml", "target_device": "CPU"} for name in ("plain", "compressed")}
    config["delicate"] = {"base_path": "delicate.onnx", "backend": "openvino"}
    for flags, precision in (([], "FP32"), (["--fast_precision"], quickest)):
        with Server("--config_path", write_config(tmp_path / "config.json", config), *flags) as server:
            assert [server.runtime(name)["precision"] for name in config] == [precision, precision, "FP32"]
            assert f"Serving 'plain' version 1 with OpenVINO on CPU in {precision}" in server.log
            assert server.log.count("--fast_precision uses it") == (precision != quickest)
            assert ("'delicate' goes to OpenVINO on CPU in FP32, because" in server.log) == (precision != "FP32")
