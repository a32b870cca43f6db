"""Milliseconds per call, from array to array, for this client and for tritonclient against one server."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http

from corkage_client import Client
from harness import models
from harness.server import Server

ROUNDS = 20


def with_triton(module, client, x):
    tensor = module.InferInput("x", x.shape, "FP32")
    tensor.set_data_from_numpy(x)
    return client.infer("m", [tensor]).as_numpy("y")


def with_ours(client, x):
    return client.infer("m", {"x": x})["y"]


def median_milliseconds(calls, x, count):
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            assert np.array_equal(call(x), x)
            for _ in range(count // ROUNDS):
                started = time.perf_counter()
                call(x)
                own.append((time.perf_counter() - started) * 1000)
    return map(statistics.median, times)


print("| Tensor | Protocol | corkage_client | tritonclient |\n|---|---|---|---|")
with (
    tempfile.TemporaryDirectory() as folder,
    Server("--model_name", "m", "--model_path", models.identity(Path(folder, "m.onnx"))) as server,
):
    for size, x, count in (("40 bytes", np.ones((1, 10), "f"), 4000), ("6 MB", np.ones((1500, 1000), "f"), 200)):
        for scheme, module, address in (
            ("http", tritonclient.http, server.rest_address),
            ("grpc", tritonclient.grpc, server.grpc_address),
        ):
            with Client(f"{scheme}://{address}") as ours, module.InferenceServerClient(address) as theirs:
                times = median_milliseconds([partial(with_ours, ours), partial(with_triton, module, theirs)], x, count)
                print(f"| {size} | {scheme} |", *(f"{each:.2f} |" for each in times), flush=True)
