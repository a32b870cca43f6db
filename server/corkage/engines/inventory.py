"""The devices of this machine, across engines."""

from functools import cache
from importlib.metadata import distributions
from typing import Any

import onnxruntime
import openvino

from corkage.devices.cpu_budget import usable_cores
from corkage.devices.targets import Target, resolve_target
from corkage.engines.onnx.cuda import cuda_cards
from corkage.engines.onnx.providers import CUDA_PROVIDER, has_provider
from corkage.engines.openvino.core import available_devices, default_device, device_properties

_OWN_LIBRARIES = ("onnx", "ai-edge-litert", "tensorflow", "tensorflow-cpu")


def find_target(wanted: Target | None) -> Target:
    """Resolves the target, or picks the default device. Raises LoadError if this machine lacks the device."""
    if wanted is None:
        return Target((default_device(),))
    if wanted.is_cuda and has_provider(CUDA_PROVIDER) and cuda_cards() is None:
        # Opening the session tells which library is missing, or what is wrong with the driver.
        return wanted
    return resolve_target(wanted, [*available_devices(), *cuda_devices()])


def cuda_devices() -> dict[str, str]:
    return (cuda_cards() or {}) if has_provider(CUDA_PROVIDER) else {}


@cache
def describe_machine() -> list[object]:
    """What an answer's last digits depend on, apart from the model and its settings."""
    keys = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES", "NPU_DRIVER_VERSION")
    devices = [[device_properties(name).get(key) for key in keys] for name in available_devices()]
    libraries = [each.version for name in _OWN_LIBRARIES for each in distributions(name=name)]
    builds = [openvino.get_version(), onnxruntime.get_build_info(), onnxruntime.__version__]
    return [*builds, libraries, usable_cores(), devices, cuda_devices()]


def describe_devices() -> dict[str, Any]:
    devices = [{"name": name, "properties": device_properties(name)} for name in available_devices()]
    devices += [{"name": name, "properties": {"FULL_DEVICE_NAME": card}} for name, card in cuda_devices().items()]
    return {"devices": devices, "default_device": default_device(), "usable_cores": usable_cores()}
