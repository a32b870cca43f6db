"""The process's one OpenVINO core, with its extensions and devices."""

import importlib.util
import logging
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from corkage.devices.targets import family
from corkage.engines.failures import plain_message
from corkage.engines.openvino.hazards.generated_kernels import WITHOUT_GENERATED_KERNELS
from corkage.errors import LoadError

log = logging.getLogger(__name__)


_MAKING_CORE = threading.Lock()


def core() -> Any:
    # With `cache` alone, two threads could each make a core, and only one core would get the extensions.
    with _MAKING_CORE:
        return _core()


@cache
def _core() -> Any:
    shared = ov.Core()
    # The package is found but not imported, since that would replace OpenVINO's own string operations everywhere.
    tokenizers = importlib.util.find_spec("openvino_tokenizers")
    for library in (
        Path(tokenizers.origin).parent.glob("lib/*openvino_tokenizers.*") if tokenizers and tokenizers.origin else ()
    ):
        try:
            shared.add_extension(str(library))
        except RuntimeError as error:
            log.warning("openvino-tokenizers must be of the same release as openvino: %s", plain_message(error))
    # Mapped weights or cache files change under a running model when someone overwrites them.
    shared.set_property({"ENABLE_MMAP": False})
    # AUTO and the other virtual devices do not pass this key on, so the safe value must be the CPU plugin's default.
    shared.set_property("CPU", WITHOUT_GENERATED_KERNELS)
    # The Python binding builds its tables of NumPy types on first use, and two threads that do so at once deadlock.
    # These two calls build the tables under the lock.
    ov.op.Constant(ov.Tensor(np.zeros(1, np.float32))).data.copy()
    ov.Type(np.dtype(np.float32))
    return shared


@cache
def add_extension(library: Path) -> None:
    try:
        core().add_extension(str(library.resolve()))
    except RuntimeError as error:
        raise LoadError(f"--cpu_extension {library} cannot be loaded: {plain_message(error)}") from None


@cache
def available_devices() -> list[str]:
    return list(core().available_devices)


def default_device() -> str:
    """Picks as OVMS does: the discrete GPU with the most free memory, else the first GPU, else the CPU."""
    gpus = {name: device_properties(name) for name in available_devices() if family(name) == "GPU"}
    return best_gpu(gpus) or "CPU"


def best_gpu(gpus: Mapping[str, Mapping[str, Any]]) -> str | None:
    def free_discrete_memory(name: str) -> float:
        gpu = gpus[name]
        if gpu.get("DEVICE_TYPE") != "DISCRETE":
            return float("-inf")
        return float(gpu.get("GPU_DEVICE_TOTAL_MEM_SIZE", 0) - sum(gpu.get("GPU_MEMORY_STATISTICS", {}).values()))

    return max(gpus, key=free_discrete_memory, default=None)


@cache
def supported_properties(device: str) -> dict[str, str]:
    """Maps each property of the device to its access: RO, RW or WO."""
    return dict(core().get_property(device, "SUPPORTED_PROPERTIES"))


def device_properties(device: str) -> dict[str, Any]:
    return read_properties(lambda key: core().get_property(device, key))


def read_properties(get_property: Any, *unlisted: str) -> dict[str, Any]:
    """Every readable property of a device or a compiled model, as JSON values."""
    properties = {}
    for key in sorted({*get_property("SUPPORTED_PROPERTIES"), *unlisted} - {"SUPPORTED_PROPERTIES"}):
        try:
            properties[key] = as_json(get_property(key))
        except (RuntimeError, TypeError):
            # Plugins list some keys that they cannot read, or that Python cannot represent.
            continue
    return properties


def as_json(value: Any) -> Any:
    if isinstance(value, ov.OVAny):
        return as_json(value.value)
    if isinstance(value, ov.Type):
        return value.to_string()
    if hasattr(value, "__members__"):
        return value.name
    if isinstance(value, dict):
        return {str(as_json(key)): as_json(item) for key, item in value.items() if key != "SUPPORTED_PROPERTIES"}
    if isinstance(value, list | tuple | set):
        return [as_json(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)
