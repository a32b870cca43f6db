"""The settings that are worth trying on this machine."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from statistics import fmean
from typing import Any

from corkage.config.server_settings import ServerSettings
from corkage.devices.cpu_budget import usable_cores
from corkage.devices.targets import family
from corkage.engines.inventory import cuda_devices
from corkage.engines.openvino.core import available_devices
from corkage.servables.loading import ModelLoadSpec
from corkage.telemetry.counters import ServableKind
from corkage.tools.tuning.samples import Tensors
from corkage.tools.tuning.subject import Candidate, TunedModel, merged

# These are settings of the server, by their keys.
Flags = dict[str, Any]

IN_FP32 = {"plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}}
WITHOUT_ACCURACY = {"accuracy": None}

_BATCH_SIZES = (4, 16, 64)
# Each worker and each instance holds a copy of the model, so more are left for a user to ask for.
_MOST_PROCESSES = 8


def placements(subject: TunedModel, file: ModelLoadSpec | None, kind: ServableKind) -> Iterator[Candidate]:
    """Yields the engines, devices and stream counts to try, or for code the instances. What is given stays as it is."""
    given = subject.settings
    if subject.server.config_path:
        return
    if kind is ServableKind.TASK:
        is_chosen = given.num_streams or "NUM_STREAMS" in given.plugin_config.common
        yield from ({"num_streams": count} for count in _stream_counts("CPU") if not is_chosen)
        return
    if not file:
        if "instances" not in given.model_fields_set:
            yield from ({"instances": count} for count in _process_counts() if count > 1)
        return
    everywhere = [*available_devices(), *cuda_devices()]
    devices = [str(given.target_device)] if given.target_device else everywhere
    backends = ["openvino", "onnxruntime"] if given.backend == "auto" else [given.backend]
    suits_onnxruntime = file.selection.onnx_info and not given.reshaping_settings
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


def batchings(samples: Sequence[Tensors], padding: dict[str, Any] | None) -> Iterator[Candidate]:
    """Yields ever larger batches, each of about that many samples."""
    rows = max([1, *(inputs[0].shape[0] for inputs in samples if inputs and inputs[0].shape)])
    for size in _BATCH_SIZES:
        batching: dict[str, Any] = {"max_batch_size": size * rows}
        if padding:
            padded = [tensor for inputs in samples for tensor in inputs if tensor.name in padding["inputs"]]
            elements = size * rows * max(1, round(fmean(tensor.shape[1] for tensor in padded)))
            # Short requests may then come in greater numbers than long ones.
            batching = {"max_batch_size": 2 * size * rows, "max_batch_elements": elements, "padding": padding}
        yield {"dynamic_batching": batching}


def needs_servers(server: ServerSettings) -> bool:
    """This process can stand for one worker, but it cannot compare transports."""
    return server.workers > 1 or not {"workers", "grpc_transport"} <= server.model_fields_set


def server_flags(server: ServerSettings) -> list[Flags]:
    """The transports and counts of workers to try. What is given stays as it is."""
    choices: dict[str, list[Any]] = {
        "workers": _process_counts(),
        "grpc_transport": ["grpcio", "h2"] if find_spec("h2corn") else ["grpcio"],
    }
    choices |= {key: [getattr(server, key)] for key in choices if key in server.model_fields_set}
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def for_each_worker(candidate: Candidate, workers: int) -> Candidate:
    """Streams and instances count per worker, so the workers share those that one process had."""
    if streams := candidate.get("plugin_config", {}).get("NUM_STREAMS"):
        return merged(candidate, {"plugin_config": {"NUM_STREAMS": max(1, streams // workers)}})
    return candidate | {key: max(1, count // workers) for key, count in candidate.items() if key == "instances"}


def _stream_counts(device: str) -> list[int]:
    cores = usable_cores()
    return sorted({1, max(1, cores // 4), max(1, cores // 2), cores}) if device == "CPU" else [1, 2]


def _process_counts() -> list[int]:
    most = min(usable_cores(), _MOST_PROCESSES)
    return sorted({1, max(1, most // 2), most})
