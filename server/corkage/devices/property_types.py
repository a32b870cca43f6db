"""Every known device property, and the values that it takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from corkage.devices.targets import parse_target
from corkage.tensors.element_types import find_element_type

Value = bool | int | float | str


class PropertyType(NamedTuple):
    """The values that a property takes: `allowed` describes them for error messages."""

    allowed: str
    # This returns the plugin's spelling of a value, or raises ValueError or KeyError.
    convert: Callable[[object], Value]


def _word(value: object) -> str:
    if not isinstance(value, Value):
        raise ValueError
    return str(value).strip().upper()


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError
    return str(value)


def _number(value: object) -> float:
    number = float(_word(value))
    if not math.isfinite(number):
        raise ValueError
    return number


def _count(value: object) -> int:
    count = int(value) if isinstance(value, float) and value.is_integer() else int(_word(value))
    if count < 0:
        raise ValueError
    return count


def _streams(value: object) -> Value:
    return {"AUTO": "AUTO", "-1": "AUTO", "NUMA": "NUMA", "-2": "NUMA"}.get(_word(value)) or _count(value)


def _precision(value: object) -> str:
    element_type = find_element_type(_word(value))
    if element_type is None:
        raise ValueError
    return element_type.name


def _words(value: object) -> list[str]:
    return [_word(item) for item in value] if isinstance(value, list) else _word(value).replace(",", " ").split()


def _device_list(value: object) -> str:
    return ",".join(parse_target("MULTI:" + ",".join(_words(value))).members)


def _distribution_policies(value: object) -> str:
    # The GPU plugin offers PIPELINE_PARALLEL under HETERO.
    if not {"TENSOR_PARALLEL", "PIPELINE_PARALLEL"}.issuperset(policies := _words(value)):
        raise ValueError
    return " ".join(sorted(set(policies)))


def _enum(*values: str, **aliases: str) -> PropertyType:
    spellings = {value: value for value in values} | aliases
    return PropertyType(f"one of {', '.join(spellings)}", lambda value: spellings[_word(value)])


_TRUTH = {"TRUE": True, "YES": True, "1": True, "FALSE": False, "NO": False, "0": False}
_BOOLEAN = PropertyType("true or false (also YES, NO, 1, 0)", lambda value: _TRUTH[_word(value)])
_PRIORITY = _enum("LOW", "MEDIUM", "HIGH", DEFAULT="MEDIUM")
_LOG_LEVELS = {"NO": "LOG_NONE", "ERR": "LOG_ERROR"} | {
    level: f"LOG_{level}" for level in ("WARNING", "INFO", "DEBUG", "TRACE")
}

_KEYS_BY_TYPE = [
    (_enum("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"), "PERFORMANCE_HINT"),
    (_enum("PERFORMANCE", "ACCURACY"), "EXECUTION_MODE_HINT"),
    (PropertyType("a count, AUTO (-1) or NUMA (-2)", _streams), "NUM_STREAMS"),
    (PropertyType("an element type such as f32 or FP16", _precision), "INFERENCE_PRECISION_HINT KV_CACHE_PRECISION"),
    (_PRIORITY, "MODEL_PRIORITY GPU_QUEUE_THROTTLE GPU_QUEUE_PRIORITY GPU_HOST_TASK_PRIORITY"),
    (_enum("ANY_CORE", "PCORE_ONLY", "ECORE_ONLY"), "SCHEDULING_CORE_TYPE"),
    (PropertyType("a set of TENSOR_PARALLEL, PIPELINE_PARALLEL", _distribution_policies), "MODEL_DISTRIBUTION_POLICY"),
    (_enum("OPTIMIZE_SIZE", "OPTIMIZE_SPEED"), "CACHE_MODE"),
    (_enum("DEFAULT", "EFFICIENT"), "WORKLOAD_TYPE"),
    (_enum("ROUND_ROBIN", "DEVICE_PRIORITY", DEFAULT="DEVICE_PRIORITY"), "SCHEDULE_POLICY"),
    (_enum(*_LOG_LEVELS.values(), **_LOG_LEVELS), "LOG_LEVEL"),
    (_enum("NONE", "CORE", "NUMA", "HYBRID_AWARE"), "AFFINITY"),
    (PropertyType('device names, as "GPU,CPU" or a list', _device_list), "MULTI_DEVICE_PRIORITIES"),
    (
        _BOOLEAN,
        "PERF_COUNT ENABLE_MMAP FORCE_TBB_TERMINATE ENABLE_CPU_PINNING ENABLE_HYPER_THREADING ALLOW_AUTO_BATCHING "
        "CPU_DENORMALS_OPTIMIZATION DEVICE_BIND_BUFFER ENABLE_STARTUP_FALLBACK ENABLE_RUNTIME_FALLBACK "
        "GPU_ENABLE_LOOP_UNROLLING GPU_DISABLE_WINOGRAD_CONVOLUTION",
    ),
    (
        PropertyType("a whole number, 0 or more", _count),
        "INFERENCE_NUM_THREADS COMPILATION_NUM_THREADS AUTO_BATCH_TIMEOUT PERFORMANCE_HINT_NUM_REQUESTS "
        "DYNAMIC_QUANTIZATION_GROUP_SIZE AVAILABLE_DEVICE_MEM_SIZE",
    ),
    (PropertyType("a number", _number), "ACTIVATIONS_SCALE_FACTOR CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE"),
    (PropertyType("a string", _text), "CACHE_DIR WEIGHTS_PATH DEVICE_ID"),
]
WRITABLE = {key: kind for kind, keys in _KEYS_BY_TYPE for key in keys.split()}

READ_ONLY = frozenset(
    {
        "AVAILABLE_DEVICES",
        "DEVICE_ARCHITECTURE",
        "DEVICE_GOPS",
        "DEVICE_LUID",
        "DEVICE_THERMAL",
        "DEVICE_TYPE",
        "DEVICE_UUID",
        "EXECUTION_DEVICES",
        "FULL_DEVICE_NAME",
        "GPU_DEVICE_TOTAL_MEM_SIZE",
        "GPU_EXECUTION_UNITS_COUNT",
        "GPU_MEMORY_STATISTICS",
        "GPU_UARCH_VERSION",
        "LOADED_FROM_CACHE",
        "MAX_BATCH_SIZE",
        "NETWORK_NAME",
        "OPTIMAL_BATCH_SIZE",
        "OPTIMAL_NUMBER_OF_INFER_REQUESTS",
        "OPTIMIZATION_CAPABILITIES",
        "RANGE_FOR_ASYNC_INFER_REQUESTS",
        "RANGE_FOR_STREAMS",
        "SUPPORTED_PROPERTIES",
    }
)
