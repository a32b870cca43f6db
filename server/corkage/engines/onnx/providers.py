"""Chooses ONNX Runtime's execution provider, and translates device properties for it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from corkage.config.kind_settings import TensorSettings
from corkage.devices.cpu_budget import visible_cores
from corkage.devices.properties import Properties
from corkage.devices.property_types import Value
from corkage.devices.targets import Target
from corkage.engines.failures import plain_message
from corkage.engines.interface import EngineOptions
from corkage.engines.onnx.model_info import OnnxModelInfo
from corkage.engines.openvino.corrections import correct
from corkage.engines.openvino.hazards.generated_kernels import WITHOUT_GENERATED_KERNELS, has_open_last_axis
from corkage.engines.openvino.hazards.survey import with_alarms
from corkage.engines.openvino.ports import read_inputs
from corkage.engines.openvino.precision import keep_fp32, keep_values_unquantised, precision_in_effect
from corkage.engines.openvino.reading import read_model
from corkage.engines.openvino.routing import PROCESS_KEYS, as_plugin_strings, route_properties
from corkage.engines.value_guards import Guard, not_empty
from corkage.errors import Declined, LoadError, UnreadableModel
from corkage.tensors.ports import Ports

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"

# What ONNX Runtime's own providers can honour: with any value, or because it is what they do anyway.
_ANY_VALUE = frozenset({"NUM_STREAMS", "INFERENCE_NUM_THREADS", "PERFORMANCE_HINT", "PERFORMANCE_HINT_NUM_REQUESTS"})
_ALWAYS: dict[str, tuple[Value, ...]] = {
    "INFERENCE_PRECISION_HINT": ("f32",),
    "EXECUTION_MODE_HINT": ("ACCURACY", "PERFORMANCE"),
    "ENABLE_CPU_PINNING": (False,),
    "ENABLE_MMAP": (False,),
    "PERF_COUNT": (False,),
}


@dataclass(frozen=True)
class Provider:
    name: str
    devices: list[str]
    streams: int
    threads: int = 1
    options: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    precision: str = "FP32"
    # Whether ONNX Runtime may rewrite the graph and repack the weights.
    optimises: bool = True
    guards: list[Guard] = field(default_factory=list)


def without_equal(properties: Properties) -> list[str]:
    """The keys that only OpenVINO can honour."""
    return [
        key
        for key, value in properties.items()
        if (key not in _ANY_VALUE and value not in _ALWAYS.get(key, ())) or value == "NUMA"
    ]


def has_provider(name: str) -> bool:
    return name in ort.get_available_providers()


def cpu_provider(properties: Properties, own_cores: int, *, is_tiny: bool) -> Provider:
    cores = int(properties.get("INFERENCE_NUM_THREADS") or own_cores)
    if "PERFORMANCE_HINT" in properties or "INFERENCE_NUM_THREADS" in properties or not is_tiny:
        streams = _streams(properties, for_throughput=cores, otherwise=1)
    else:
        # Each session has a thread pool of its own. Tiny models gain nothing from one, and come in hundreds.
        streams = _streams(properties, for_throughput=cores, otherwise=cores)
    if "INFERENCE_NUM_THREADS" in properties:
        # As OpenVINO does: each stream takes a thread.
        streams = min(streams, cores)
    # The pool is shared by all streams, and each caller's own thread works too.
    return Provider(CPU_PROVIDER, ["CPU"], streams, threads=max(1, cores - streams + 1))


def reference_provider(cores: int) -> Provider:
    """It runs each operator as the file has it, which also loads in a fifth of the time."""
    return Provider(CPU_PROVIDER, ["CPU"], 1, threads=cores, optimises=False)


def cuda_provider(target: Target, properties: Properties, *, fast_precision: bool) -> Provider:
    if refused := without_equal(properties):
        raise LoadError(f"plugin_config: CUDA has no equal of {', '.join(refused)}")
    options = {"device_id": target.devices[0].partition(".")[2] or "0"}
    mode = properties.get("EXECUTION_MODE_HINT", "PERFORMANCE" if fast_precision else "ACCURACY")
    if "INFERENCE_PRECISION_HINT" in properties or mode == "ACCURACY":
        # By default, recent cards multiply FP32 with a 10-bit mantissa.
        options["use_tf32"] = "0"
    streams = _streams(properties, for_throughput=2, otherwise=1)
    threads, precision = int(properties.get("INFERENCE_NUM_THREADS") or 1), "FP32" if "use_tf32" in options else "TF32"
    return Provider(CUDA_PROVIDER, target.devices, streams, threads, options, precision=precision)


def openvino_provider(
    path: Path, onnx_info: OnnxModelInfo, settings: TensorSettings, target: Target, engine_options: EngineOptions
) -> Provider:
    """Raises Declined for a model that needs an alarm in its graph, since the provider cannot be given one."""
    if not has_provider(OPENVINO_PROVIDER):
        raise LoadError(
            'this build of ONNX Runtime has no OpenVINO provider; set "backend": "openvino", '
            "or leave out target_device and OpenVINO's properties"
        )
    # The provider skips a key that it does not know with only a warning, so keys are checked here first.
    routed = route_properties(settings.plugin_config, target, engine_options.cores)
    everything = routed.outer | {key: value for own in routed.per_device.values() for key, value in own.items()}
    refused = [key for key in (*PROCESS_KEYS, "PERF_COUNT") if everything.get(key)]
    if refused or target.virtual == "BATCH":
        what = ", ".join(refused) or target
        raise LoadError(f'ONNX Runtime\'s OpenVINO provider cannot honour {what}; set "backend": "openvino"')
    if engine_options.cache_dir and settings.allow_cache is not False:
        routed.outer.setdefault("CACHE_DIR", str(engine_options.cache_dir))
    try:
        graph = read_model(path, onnx_info.external_files)
        corrected = correct(graph)
        _, hazards = with_alarms(graph, Ports(read_inputs(graph)))
    except (UnreadableModel, RuntimeError) as error:
        raise Declined(plain_message(error)) from None
    if hazards.drawback or hazards.alarms:
        raise Declined(hazards.drawback or f"OpenVINO would go wrong when {hazards.alarms[0]}")
    if corrected:
        raise Declined(f"OpenVINO would compute {corrected[0]} wrongly")
    guards = [*hazards.guards, *map(not_empty, hazards.stale_after_empty)]
    if not engine_options.fast_precision:
        keep_fp32(routed, settings.plugin_config)
        keep_values_unquantised(routed, settings.plugin_config)

    cpu = routed.per_device.get("CPU")
    if cpu is not None and has_open_last_axis(graph):
        if len(target.devices) > 1:
            raise Declined(f"the provider cannot keep {target.virtual} from reusing a CPU kernel for other sizes")
        cpu |= WITHOUT_GENERATED_KERNELS
        # The cache does not go by that property, and might give back a compilation with them.
        if cache := routed.outer.get("CACHE_DIR"):
            routed.outer["CACHE_DIR"] = f"{cache}/without-generated-kernels"
    if cpu is not None and 1 in (cpu.get("INFERENCE_NUM_THREADS"), visible_cores()):
        # On one stream of one thread, the provider answers a failed request with the outputs of the one before, and
        # crashes when it is freed. With no streams, OpenVINO runs on the caller's thread and does neither.
        cpu["NUM_STREAMS"] = 0
    if target.virtual:
        config = {target.virtual: routed.outer, **routed.per_device}
    else:
        config = {device: routed.outer | own for device, own in routed.per_device.items()}
    load_config = json.dumps({device: as_plugin_strings(own) for device, own in config.items()})
    # The provider refuses a virtual device over a single one.
    device_type = str(target) if len(target.devices) > 1 else target.devices[0]
    streams = _streams(everything, for_throughput=engine_options.cores, otherwise=1)
    options = {"device_type": device_type, "load_config": load_config}
    return Provider(
        OPENVINO_PROVIDER,
        target.devices,
        streams,
        options=options,
        warnings=routed.warnings,
        precision=precision_in_effect(routed),
        guards=guards,
        optimises=False,
    )


def _streams(properties: Properties, *, for_throughput: int, otherwise: int) -> int:
    streams = properties.get("NUM_STREAMS")
    if isinstance(streams, int):
        return max(1, streams)
    if streams == "AUTO" or "THROUGHPUT" in str(properties.get("PERFORMANCE_HINT")):
        return min(for_throughput, int(properties.get("PERFORMANCE_HINT_NUM_REQUESTS") or for_throughput))
    return otherwise
