"""A hundred models of 45 MB under skewed traffic, ten at a time. Further arguments are flags for the server."""

import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from checked_load import Request, checked_round
from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, grpc_request
from harness.server import Server, write_config
from memory import megabytes

MODELS, LOADED, WIDTH = 100, 10, 3354
CLIENTS, SECONDS, PERIODS = 8, 120, 4
# By Zipf's law with this exponent, the ten most popular models get 83% of the calls.
SKEW = 1.5
MOST_BYTES = 1.5e9
X = np.random.default_rng(0).random((1, WIDTH), "f")


def check(expected, actual):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def timed_call(server, expected, index, call=grpc_raw):
    started = time.perf_counter()
    answer = call(server, f"m{index}", {"x": X})
    took = time.perf_counter() - started
    check(expected[index], answer["y"])
    return took


def skewed_traffic(server, expected):
    weights, end = [1 / rank**SKEW for rank in range(1, MODELS + 1)], time.monotonic() + SECONDS

    def client(seed):
        chooser, times = random.Random(seed), []
        while time.monotonic() < end:
            (index,) = chooser.choices(range(MODELS), weights)
            times.append(timed_call(server, expected, index, BOTH_PROTOCOLS[seed % 2]))
        return times

    loads, samples = server.metric("corkage_loads_total"), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        while time.monotonic() < end:
            samples.append(megabytes(server))
            time.sleep(0.1)
        times = [took for each in clients for took in each.result()]
    median, slow = np.percentile(times, [50, 99]) * 1000
    print(f"{len(times)} calls, all right, with {server.metric('corkage_loads_total') - loads:.0f} loads")
    print(f"Median {median:.1f} ms, p99 {slow:.0f} ms")
    periods = np.array_split(samples, PERIODS)
    print(
        "MB in each period, median (peak):", ", ".join(f"{np.median(each):.0f} ({each.max():.0f})" for each in periods)
    )
    return max(samples)


def warm_calls(server, expected):
    """`always` has the files of `m0`, and is loaded at start."""
    medians = {"m0": [], "always": []}
    for _ in range(7):
        for name, found in medians.items():
            request = Request(grpc_request(name, {"x": X}).SerializeToString(), partial(check, expected[0]))
            found.append(statistics.median(checked_round(server.grpc_port, [request], 1, 1).latencies) * 1000)
    print(
        "A warm call: {:.2f} ms on demand, {:.2f} ms loaded at start".format(*map(statistics.median, medians.values()))
    )


with tempfile.TemporaryDirectory() as temporary:
    folder, answers = Path(temporary), [models.dense_answer(X, seed) for seed in range(MODELS)]
    entries = {f"m{seed}": {"base_path": models.dense(folder / f"m{seed}.onnx", seed, WIDTH)} for seed in range(MODELS)}
    config = write_config(folder / "config.json", entries)
    flags = "--load=on_demand", f"--max_loaded_models={LOADED}", "--metrics_enable", *sys.argv[1:]
    began = time.perf_counter()
    with Server("--config_path", config, *flags) as running:
        print(f"Ready after {time.perf_counter() - began:.1f} s, with {megabytes(running):.0f} MB", flush=True)
        for title, count in (("The first call to a model, which verifies it", MODELS), ("A later load", 30)):
            seconds = statistics.median(timed_call(running, answers, index) for index in range(count))
            print(f"{title}: {seconds * 1000:.0f} ms, with {megabytes(running):.0f} MB afterwards", flush=True)
        peak = skewed_traffic(running, answers)
        write_config(config, entries | {"always": entries["m0"] | {"load": "at_start"}})
        running.reload().raise_for_status()
        warm_calls(running, answers)
    assert peak * 1e6 < MOST_BYTES, f"memory reached {peak:.0f} MB"
