"""A hundred models of 45 MB under skewed traffic, ten at a time. Further arguments are flags for the server."""

import random
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from grpc_load import grpc_round, request
from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw
from harness.server import Server, write_config
from load import beside, checked_round, run
from memory import megabytes
from turns import medians

MODELS, LOADED, WIDTH = 100, 10, 3354
CLIENTS, SECONDS, PERIODS = 8, 120, 4
# By Zipf's law with this exponent, the ten most popular models get 83% of the calls.
SKEW = 1.5
MOST_BYTES = 1.5e9
X = np.random.default_rng(0).random((1, WIDTH), "f")


def check(expected, actual):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def call_milliseconds(server, expected, index):
    started = time.perf_counter()
    answer = grpc_raw(server, f"m{index}", {"x": X})
    took = time.perf_counter() - started
    check(expected[index], answer["y"])
    return 1000 * took


def skewed_traffic(server, expected):
    weights, loads = [1 / rank**SKEW for rank in range(1, MODELS + 1)], server.metric("corkage_loads_total")

    def ask(chooser, call):
        (index,) = chooser.choices(range(MODELS), weights)
        return expected[index], call(server, f"m{index}", {"x": X})["y"]

    clients = [partial(ask, random.Random(seed), BOTH_PROTOCOLS[seed % 2]) for seed in range(CLIENTS)]
    traffic = checked_round(clients, SECONDS, lambda answer: check(*answer))
    calls, readings = run(beside(traffic, partial(megabytes, server), repeat(0.1)))
    median, slow = np.percentile([call.milliseconds for call in calls], [50, 99])
    print(f"{len(calls)} calls, all right, with {server.metric('corkage_loads_total') - loads:.0f} loads")
    print(f"Median {median:.1f} ms, p99 {slow:.0f} ms")
    samples = [reading.answer for reading in readings]
    periods = np.array_split(samples, PERIODS)
    print(
        "MB in each period, median (peak):", ", ".join(f"{np.median(each):.0f} ({each.max():.0f})" for each in periods)
    )
    return max(samples)


def warm_calls(server, expected):
    """`always` has the files of `m0`, and is loaded at start."""

    def milliseconds(name):
        requests = [request(name, {"x": X}, partial(check, expected[0]))]
        return statistics.median(grpc_round(server, requests, 1, 1).milliseconds)

    on_demand, at_start = medians({name: partial(milliseconds, name) for name in ("m0", "always")}, 7).values()
    print(f"A warm call: {on_demand:.2f} ms on demand, {at_start:.2f} ms loaded at start")


with tempfile.TemporaryDirectory() as temporary:
    folder, answers = Path(temporary), [models.dense_answer(X, seed) for seed in range(MODELS)]
    entries = {f"m{seed}": {"base_path": models.dense(folder / f"m{seed}.onnx", seed, WIDTH)} for seed in range(MODELS)}
    config = write_config(folder / "config.json", entries)
    flags = "--load=on_demand", f"--max_loaded_models={LOADED}", "--metrics_enable", *sys.argv[1:]
    began = time.perf_counter()
    with Server("--config_path", config, *flags) as running:
        print(f"Ready after {time.perf_counter() - began:.1f} s, with {megabytes(running):.0f} MB", flush=True)
        for title, count in (("The first call to a model, which verifies it", MODELS), ("A later load", 30)):
            took = statistics.median(call_milliseconds(running, answers, index) for index in range(count))
            print(f"{title}: {took:.0f} ms, with {megabytes(running):.0f} MB afterwards", flush=True)
        peak = skewed_traffic(running, answers)
        write_config(config, entries | {"always": entries["m0"] | {"load": "at_start"}})
        running.reload().raise_for_status()
        warm_calls(running, answers)
    assert peak * 1e6 < MOST_BYTES, f"memory reached {peak:.0f} MB"
