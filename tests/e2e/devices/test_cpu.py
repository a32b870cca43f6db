"""Devices and properties in a real server that has no GPU."""

import json
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import grpc_raw, refusal, strings
from harness.server import Server, run_corkage, write_config

X = np.random.default_rng(0).random((2, 64), "f")
# Hides any GPU from OpenCL.
NO_GPU = {"OCL_ICD_VENDORS": "/nonexistent"}
TUNED = {
    "performance_hint": "throughput",
    "CPU_THROUGHPUT_STREAMS": "1",
    "CPU_THREADS_NUM": 1,
    "INFERENCE_PRECISION_HINT": "FP32",
    "EXECUTION_MODE_HINT": "accuracy",
    "PERFORMANCE_HINT_NUM_REQUESTS": "4",
    "SCHEDULING_CORE_TYPE": "any_core",
    "ENABLE_HYPER_THREADING": 0,
    "AFFINITY": "NONE",
    "CPU_DENORMALS_OPTIMIZATION": "yes",
    "CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": "0.5",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64,
    "KV_CACHE_PRECISION": "FP16",
    "MODEL_DISTRIBUTION_POLICY": [],
    "LOG_LEVEL": "err",
    "CACHE_MODE": "optimize_speed",
    "ALLOW_AUTO_BATCHING": False,
    "AUTO_BATCH_TIMEOUT": "5",
    "FORCE_TBB_TERMINATE": False,
    "ENABLE_MMAP": False,
    "PERF_COUNT": 1,
    "ENABLE_CPU_RESERVATION": False,
}
FOR_EITHER = {
    "GPU_QUEUE_THROTTLE": "low",
    "MODEL_PRIORITY": "high",
    "DEVICE_PROPERTIES": {"CPU": {"INFERENCE_NUM_THREADS": 1}, "GPU": {"INFERENCE_PRECISION_HINT": "f16"}},
}
WORKING = {
    "default": {},
    "tuned": {"plugin_config": TUNED, "nireq": 3},
    "auto": {"target_device": "AUTO"},
    "either": {"target_device": "AUTO:GPU,CPU", "plugin_config": FOR_EITHER},
    "hetero": {"target_device": "HETERO:CPU", "plugin_config": {"NUM_STREAMS": 1}},
    "multi": {"target_device": "MULTI:CPU"},
    "batch": {"target_device": "BATCH:CPU(2)", "batch_size": 2, "plugin_config": {"AUTO_BATCH_TIMEOUT": 1}},
}
FAILING = {
    "no-gpu": ({"target_device": "GPU"}, "this machine has CPU. An Intel GPU needs its OpenCL runtime"),
    "misspelt": ({"plugin_config": {"NUM_STREAM": 2}}, "did you mean 'NUM_STREAMS'"),
    "not-for-cpu": ({"plugin_config": {"MODEL_PRIORITY": "HIGH"}}, "MODEL_PRIORITY is not a property of CPU"),
    "nested": ({"plugin_config": {"DEVICE_PROPERTIES": {"CPU": {"GPU_QUEUE_THROTTLE": "LOW"}}}}, "not a property"),
    "wrong-type": ({"plugin_config": {"NUM_STREAMS": "many"}}, "NUM_STREAMS cannot be 'many': expected a count"),
    "misspelt-auto": ({"target_device": "AUTO:GPU,CPU", "plugin_config": {"NUM_STREAM": 2}}, "did you mean"),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return models.ir_dense(tmp_path_factory.mktemp("cpu") / "dense.xml")


@pytest.fixture(scope="module")
def server(dense):
    config = {name: settings for name, (settings, _) in FAILING.items()} | WORKING
    config = {name: settings | {"base_path": dense} for name, settings in config.items()}
    with Server("--config_path", write_config(dense.with_name("config.json"), config), env=NO_GPU) as running:
        yield running


@pytest.mark.parametrize("name", WORKING)
def test_every_route_ends_on_the_cpu(server, name):
    assert not server.failure(name)
    np.testing.assert_allclose(grpc_raw(server, name, {"x": X})["y"], models.dense_answer(X), atol=2e-2)
    assert server.runtime(name)["execution_devices"] == ["CPU"]


@pytest.mark.parametrize("name", FAILING)
def test_a_wrong_device_or_property_fails_only_its_model(server, name):
    assert server.states(name) == {1: "LOADING"}
    assert FAILING[name][1] in server.failure(name)


def test_properties_are_read_back_from_the_engine(server):
    runtime = server.runtime("tuned")
    expected = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "EXECUTION_MODE_HINT": "ACCURACY",
        "CPU_DENORMALS_OPTIMIZATION": True,
        "CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": 0.5,
        "KV_CACHE_PRECISION": "f16",
        "LOG_LEVEL": "ERR",
    }
    assert {key: runtime["properties"][key] for key in expected} == expected
    assert runtime["slots"] == 3
    assert "AFFINITY" in runtime["warnings"][0]
    assert server.runtime("default")["properties"]["PERFORMANCE_HINT"] == "LATENCY"


def test_perf_count_gives_the_time_per_operation(server):
    grpc_raw(server, "tuned", {"x": np.ones((2000, 64), "f")})
    operations = server.runtime("tuned")["operations"]
    assert any(each["type"] in ("FullyConnected", "MatMul") and each["microseconds"] > 0 for each in operations)
    assert "operations" not in server.runtime("default")


def test_auto_says_which_properties_had_no_device(server):
    runtime = server.runtime("either")
    assert runtime["warnings"] == ["GPU_QUEUE_THROTTLE is not in effect, since the model runs on no GPU"]
    assert runtime["properties"]["MODEL_PRIORITY"] == "HIGH"
    assert runtime["properties"]["DEVICE_PROPERTIES"]["CPU"]["INFERENCE_NUM_THREADS"] == 1


def test_devices_over_rest_and_on_the_command_line(server):
    described = server.get("/v2/devices")
    cpu = described["devices"][0]
    assert (cpu["name"], described["default_device"]) == ("CPU", "CPU")
    assert "FP32" in cpu["properties"]["OPTIMIZATION_CAPABILITIES"]
    assert json.loads(run_corkage("devices", "--json").stdout)["devices"][0] == cpu
    assert cpu["properties"]["FULL_DEVICE_NAME"].split()[0] in run_corkage("devices").stdout


def test_inspect(server, dense):
    shown = json.loads(run_corkage("inspect", dense, "--json", "--target-device", "CPU").stdout)
    assert shown == server.runtime("default") | {"name": "dense", "spot_checks": shown["spot_checks"]}
    text = run_corkage("inspect", dense, "--batch_size", "1:4", "--target_device", "CPU").stdout
    assert all(part in text for part in ("(1:4,64)", "FP32", "openvino", "CPU", "INFERENCE_PRECISION_HINT"))
    missing = run_corkage("inspect", dense.with_name("dens.xml"))
    assert missing.returncode == 1, missing.stderr
    assert missing.stderr.count("\n") == 1
    assert "did you mean 'dense.xml'" in missing.stderr


def test_the_cache_is_used_and_never_serves_old_weights(tmp_path):
    flags = ["--model_name", "m", "--model_path", tmp_path / "m.xml", "--cache_dir", tmp_path / "new/cache"]
    # The process that verifies would fill the cache before the server looks.
    flags += ["--verify", "off"]
    models.ir_dense(tmp_path / "m.xml")
    for seed, from_cache in ((0, False), (0, True), (1, False)):
        if seed:
            (tmp_path / "m.bin").write_bytes(models.dense_weights(seed, 64).tobytes())
        with Server(*flags, env=NO_GPU) as server:
            assert server.runtime("m")["properties"]["LOADED_FROM_CACHE"] == from_cache
            np.testing.assert_allclose(grpc_raw(server, "m", {"x": X})["y"], models.dense_answer(X, seed), atol=2e-2)


@pytest.fixture
def case_folder(tmp_path):
    """A model that takes text, with an operation that only the tokenizers extension has."""
    tokenizers = pytest.importorskip("openvino_tokenizers")

    def fold(x):
        parts = ov.opset15.string_tensor_unpack(x).outputs()
        folded = tokenizers._get_factory().create("CaseFold", parts, {"encoding": "utf-8"})
        return ov.opset15.string_tensor_pack(*folded.outputs())

    return models.ir(tmp_path / "fold.xml", fold, [-1], ov.Type.string), tokenizers._ext_path


def test_the_tokenizers_extension_loads_by_itself(case_folder):
    with Server("--model_name", "m", "--model_path", case_folder[0], env=NO_GPU) as server:
        assert grpc_raw(server, "m", {"x": strings("ŻÓŁĆ", "Ab")})["y"].tolist() == ["żółć".encode(), b"ab"]
        assert "at least one element" in refusal(grpc_raw, server, "m", {"x": strings()}).text


def test_the_tokenizers_extension_may_also_be_named_through_a_link(case_folder, tmp_path):
    (link := tmp_path / "libopenvino_tokenizers.so").symlink_to(case_folder[1])
    with Server("--model_name", "m", "--model_path", case_folder[0], "--cpu_extension", link, env=NO_GPU) as server:
        assert grpc_raw(server, "m", {"x": strings("Ab")})["y"].tolist() == [b"ab"]


def test_cpu_extension(case_folder):
    model, library = case_folder
    hiding = (
        "import sys; sys.modules['openvino_tokenizers'] = None; from corkage.cli.main import main; sys.exit(main())"
    )
    command, flags = [sys.executable, "-c", hiding], ["--model_name", "m", "--model_path", model]
    without = subprocess.run([*command, "inspect", model], capture_output=True, text=True)
    assert without.returncode == 1, without.stderr
    assert "unsupported opset: extension" in without.stderr
    with Server(*flags, "--cpu_extension", library, command=command, env=NO_GPU) as server:
        assert grpc_raw(server, "m", {"x": strings("Ab")})["y"].tolist() == [b"ab"]
    assert "cannot be loaded" in run_corkage("inspect", model, "--cpu_extension", model).stderr
