"""The settings that are worth trying for a model on this machine."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from corkage.config.model_settings import ModelSettings
from corkage.devices.cpu_budget import usable_cores
from corkage.devices.targets import family
from corkage.engines.onnx.providers import CUDA_PROVIDER, has_provider
from corkage.engines.openvino.core import available_devices

# A candidate holds the keys of a config entry that one trial sets.
Candidate = dict[str, Any]

_BATCH_SIZES = (4, 16, 64)


def placements(path: Path, given: ModelSettings) -> Iterator[Candidate]:
    """Yields the engines, devices and stream counts to try. What the user has set stays as it is."""
    everywhere = available_devices() + ["CUDA"] * has_provider(CUDA_PROVIDER)
    devices = [str(given.target_device)] if given.target_device else everywhere
    backends = ["openvino", "onnxruntime"] if given.backend == "auto" else [given.backend]
    suits_onnxruntime = path.suffix.lower() == ".onnx" and not given.reshaping_settings
    is_fixed = {"NUM_STREAMS", "PERFORMANCE_HINT"} & given.plugin_config.common.keys()
    for device, backend in product(devices, backends):
        if backend == "onnxruntime" and not (suits_onnxruntime and family(device) in ("CPU", "CUDA")):
            continue
        if backend == "openvino" and family(device) == "CUDA":
            continue
        # Naming the CPU would select ONNX Runtime's OpenVINO provider instead of its native CPU provider.
        is_native = (backend, device) == ("onnxruntime", "CPU") and not given.target_device
        where = {"backend": backend} | ({} if is_native else {"target_device": device})
        if is_fixed or family(device) == "NPU":
            yield where
        else:
            yield from (where | {"plugin_config": {"NUM_STREAMS": count}} for count in _stream_counts(device))


def batchings(rows: int, *, has_fixed_batch: bool) -> Iterator[Candidate]:
    """Yields the batching settings to try. `rows` is the largest row count of any sample."""
    for size in _BATCH_SIZES:
        yield {"dynamic_batching": {"max_batch_size": size * rows}} | ({"batch_size": -1} if has_fixed_batch else {})


def _stream_counts(device: str) -> list[int]:
    cores = usable_cores()
    return sorted({1, max(1, cores // 4), max(1, cores // 2), cores}) if device == "CPU" else [1, 2]
