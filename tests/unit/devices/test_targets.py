import pytest

from corkage.devices.targets import parse_target, resolve_target
from corkage.engines.openvino.core import best_gpu
from corkage.errors import LoadError

WORKSTATION = ["CPU", "GPU.0", "GPU.1", "NPU"]


@pytest.mark.parametrize(
    ("text", "available", "resolved"),
    [
        ("gpu", WORKSTATION, "GPU"),
        ("GPU.1", WORKSTATION, "GPU.1"),
        ("GPU.0", ["CPU", "GPU"], "GPU.0"),
        ("NPU", WORKSTATION, "NPU"),
        ("AUTO", WORKSTATION, "AUTO:GPU.0,GPU.1,CPU"),
        ("AUTO", ["CPU"], "AUTO:CPU"),
        ("AUTO:-CPU", WORKSTATION, "AUTO:GPU.0,GPU.1"),
        ("AUTO:GPU, CPU", ["CPU"], "AUTO:CPU"),
        ("HETERO:GPU.1,CPU", WORKSTATION, "HETERO:GPU.1,CPU"),
        ("MULTI:GPU(2),CPU", WORKSTATION, "MULTI:GPU(2),CPU"),
        ("BATCH:GPU(16)", WORKSTATION, "BATCH:GPU(16)"),
    ],
)
def test_resolving(text, available, resolved):
    assert str(resolve_target(parse_target(text), available)) == resolved


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("GPU", "GPU is not available; this machine has CPU. An Intel GPU needs its OpenCL"),
        ("AUTO:GPU,NPU", "GPU is not available"),
        ("HETERO:GPU,CPU", "GPU is not available"),
        ("MULTI:NPU,CPU", "intel-level-zero-npu"),
        ("CPUU", "did you mean 'CPU'"),
        ("HETERO", "needs its devices"),
        ("AUTO:-CPU", "leaves no device"),
    ],
)
def test_missing_devices(text, complaint):
    with pytest.raises(LoadError, match=complaint):
        resolve_target(parse_target(text), ["CPU"])


@pytest.mark.parametrize("text", ["GPU,CPU", "AUTO:", "GPU:0", "GPU.x", "-CPU", "AUTO:CUDA,CPU"])
def test_malformed_targets(text):
    with pytest.raises(ValueError, match=r"expected a device|not an OpenVINO device"):
        parse_target(text)


def test_the_default_gpu_is_the_discrete_one_with_most_free_memory():
    integrated = {"DEVICE_TYPE": "INTEGRATED", "GPU_DEVICE_TOTAL_MEM_SIZE": 64}
    busy = {"DEVICE_TYPE": "DISCRETE", "GPU_DEVICE_TOTAL_MEM_SIZE": 16, "GPU_MEMORY_STATISTICS": {"usm_device": 12}}
    idle = {"DEVICE_TYPE": "DISCRETE", "GPU_DEVICE_TOTAL_MEM_SIZE": 8}
    assert best_gpu({"GPU.0": integrated, "GPU.1": busy, "GPU.2": idle}) == "GPU.2"
    assert best_gpu({"GPU.0": integrated, "GPU.1": integrated}) == "GPU.0"
    assert best_gpu({}) is None
