import pytest

from corkage.devices.properties import parse_plugin_config

ENUMS = {
    "PERFORMANCE_HINT": "LATENCY THROUGHPUT CUMULATIVE_THROUGHPUT",
    "EXECUTION_MODE_HINT": "PERFORMANCE ACCURACY",
    "MODEL_PRIORITY": "LOW MEDIUM HIGH",
    "GPU_QUEUE_THROTTLE": "LOW MEDIUM HIGH",
    "GPU_QUEUE_PRIORITY": "LOW MEDIUM HIGH",
    "GPU_HOST_TASK_PRIORITY": "LOW MEDIUM HIGH",
    "SCHEDULING_CORE_TYPE": "ANY_CORE PCORE_ONLY ECORE_ONLY",
    "MODEL_DISTRIBUTION_POLICY": "TENSOR_PARALLEL",
    "CACHE_MODE": "OPTIMIZE_SIZE OPTIMIZE_SPEED",
    "WORKLOAD_TYPE": "DEFAULT EFFICIENT",
    "SCHEDULE_POLICY": "ROUND_ROBIN DEVICE_PRIORITY",
    "LOG_LEVEL": "LOG_NONE LOG_ERROR LOG_WARNING LOG_INFO LOG_DEBUG LOG_TRACE",
}
BOOLEANS = """PERF_COUNT ENABLE_MMAP FORCE_TBB_TERMINATE ENABLE_CPU_PINNING ENABLE_HYPER_THREADING ALLOW_AUTO_BATCHING
    CPU_DENORMALS_OPTIMIZATION DEVICE_BIND_BUFFER ENABLE_STARTUP_FALLBACK ENABLE_RUNTIME_FALLBACK
    GPU_ENABLE_LOOP_UNROLLING GPU_DISABLE_WINOGRAD_CONVOLUTION"""
INTEGERS = """INFERENCE_NUM_THREADS COMPILATION_NUM_THREADS AUTO_BATCH_TIMEOUT PERFORMANCE_HINT_NUM_REQUESTS
    DYNAMIC_QUANTIZATION_GROUP_SIZE AVAILABLE_DEVICE_MEM_SIZE"""
READ_ONLY = """SUPPORTED_PROPERTIES AVAILABLE_DEVICES NETWORK_NAME OPTIMAL_NUMBER_OF_INFER_REQUESTS RANGE_FOR_STREAMS
    RANGE_FOR_ASYNC_INFER_REQUESTS OPTIMAL_BATCH_SIZE MAX_BATCH_SIZE EXECUTION_DEVICES LOADED_FROM_CACHE
    FULL_DEVICE_NAME DEVICE_ARCHITECTURE DEVICE_TYPE DEVICE_GOPS DEVICE_THERMAL DEVICE_UUID DEVICE_LUID
    OPTIMIZATION_CAPABILITIES GPU_DEVICE_TOTAL_MEM_SIZE GPU_UARCH_VERSION GPU_EXECUTION_UNITS_COUNT
    GPU_MEMORY_STATISTICS"""
# The keys, the values that they take with what each becomes, and values that they refuse.
TYPES = [
    *[(key, [(word.lower(), word) for word in words.split()], ["FASTEST", 3, None]) for key, words in ENUMS.items()],
    (BOOLEANS, [(1, True), (0, False), ("YES", True), ("no", False), ("true", True), (False, False)], [2, "maybe", []]),
    (INTEGERS, [(4, 4), ("4", 4), (4.0, 4), (0, 0)], [1.5, -1, True, "many", {}]),
    ("ACTIVATIONS_SCALE_FACTOR CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE", [("0.5", 0.5), (1, 1.0)], [True, "nan", "x"]),
    ("CACHE_DIR WEIGHTS_PATH DEVICE_ID", [("/Mixed/Case", "/Mixed/Case"), (1, "1")], [True, [], None]),
    ("NUM_STREAMS", [(2, 2), ("2", 2), ("auto", "AUTO"), (-1, "AUTO"), ("Numa", "NUMA"), ("-2", "NUMA")], [-3, True]),
    ("INFERENCE_PRECISION_HINT KV_CACHE_PRECISION", [("FP32", "f32"), ("F16", "f16"), ("uint8", "u8")], ["f33", 32]),
    ("MODEL_PRIORITY GPU_QUEUE_THROTTLE GPU_QUEUE_PRIORITY GPU_HOST_TASK_PRIORITY", [("default", "MEDIUM")], []),
    ("SCHEDULE_POLICY", [("DEFAULT", "DEVICE_PRIORITY")], []),
    ("LOG_LEVEL", [("no", "LOG_NONE"), ("ERR", "LOG_ERROR"), ("warning", "LOG_WARNING"), ("TRACE", "LOG_TRACE")], []),
    ("MODEL_DISTRIBUTION_POLICY", [(["tensor_parallel"], "TENSOR_PARALLEL"), ([], "")], []),
    ("MULTI_DEVICE_PRIORITIES", [("cpu, gpu.1", "CPU,GPU.1"), (["GPU", "CPU"], "GPU,CPU")], [3, "", {}]),
]


@pytest.mark.parametrize(("key", "taken", "refused"), [(key, *rest) for keys, *rest in TYPES for key in keys.split()])
def test_each_key_converts_its_values_and_refuses_others(key, taken, refused):
    for given, expected in taken:
        ((name, value),) = parse_plugin_config({key.lower(): given}).common.items()
        assert (name, value, type(value)) == (key, expected, type(expected))
    for given in refused:
        with pytest.raises(ValueError, match=": expected ") as raised:
            parse_plugin_config({key: given})
        assert str(raised.value).startswith(f"{key} cannot be {given!r}")


@pytest.mark.parametrize("key", READ_ONLY.split())
def test_read_only_keys(key):
    with pytest.raises(ValueError, match=f"{key} is read-only"):
        parse_plugin_config({key: 1})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"CPU_THROUGHPUT_STREAMS": "CPU_THROUGHPUT_AUTO"}, {"PERFORMANCE_HINT": "THROUGHPUT"}),
        ({"GPU_THROUGHPUT_STREAMS": "GPU_THROUGHPUT_AUTO"}, {"PERFORMANCE_HINT": "THROUGHPUT"}),
        ({"CPU_THROUGHPUT_STREAMS": "4"}, {"NUM_STREAMS": 4}),
        ({"GPU_THROUGHPUT_STREAMS": 2}, {"NUM_STREAMS": 2}),
        ({"CPU_THREADS_NUM": 3}, {"INFERENCE_NUM_THREADS": 3}),
        ({"AFFINITY": "core"}, {"ENABLE_CPU_PINNING": True}),
        ({"AFFINITY": "HYBRID_AWARE"}, {"ENABLE_CPU_PINNING": True}),
        ({"AFFINITY": "NONE"}, {"ENABLE_CPU_PINNING": False}),
        ({"AFFINITY": "NUMA"}, {"ENABLE_CPU_PINNING": False}),
        ({"a_newer_key": "Value"}, {"A_NEWER_KEY": "Value"}),
    ],
)
def test_older_and_newer_keys(given, expected):
    config = parse_plugin_config(given)
    assert config.common == expected
    assert len(config.warnings) == (1 if "AFFINITY" in given else 0), config.warnings


def test_device_properties_override_from_general_to_particular():
    per_device = {"gpu": {"num_streams": "2", "PERF_COUNT": 1}, "GPU.1": {"NUM_STREAMS": 3}}
    config = parse_plugin_config({"NUM_STREAMS": 1, "device_properties": per_device})
    assert config.for_device("CPU") == {"NUM_STREAMS": 1}
    assert config.for_device("GPU.0") == {"NUM_STREAMS": 2, "PERF_COUNT": True}
    assert config.for_device("GPU.1") == {"NUM_STREAMS": 3, "PERF_COUNT": True}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"MODEL_PTR": "x"}, "cannot be set from a file"),
        ({"NUM_STREAMS": 1, "CPU_THROUGHPUT_STREAMS": 2}, "set twice"),
        ({"DEVICE_PROPERTIES": {"NUM_STREAMS": 2}}, "expected a map"),
        ({"DEVICE_PROPERTIES": {"GPU": {"NUM_STREAMS": "x"}}}, "NUM_STREAMS cannot be 'x'"),
        ({"CPU": {"NUM_STREAMS": 2}}, "expected a string, a number or a boolean"),
    ],
)
def test_mistakes(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_plugin_config(given)
