"""Milliseconds per call, from array to array, for both of our clients, tritonclient and a gRPC stream."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http

from corkage_client import AsyncClient, Client
from harness import models
from harness.calls import grpc_request, read_grpc
from harness.server import Server
from load import keep_calling, run
from turns import medians

ROUNDS = 20


def with_triton(module, client, x):
    tensor = module.InferInput("x", x.shape, "FP32")
    tensor.set_data_from_numpy(x)
    return client.infer("m", [tensor]).as_numpy("y")


def with_ours(client, x):
    return client.infer("m", {"x": x})["y"]


def one_round(call, x, count):
    """Only the first answer is checked and none is kept, since either would disturb the next call's memory."""
    assert np.array_equal(call(x), x)

    def call_and_forget():
        call(x)

    return [each.milliseconds for each in run(keep_calling(call_and_forget, [None] * count))]


def awaited_round(url, x, count):
    async def calls():
        async with AsyncClient(url) as client:
            assert np.array_equal((await client.infer("m", {"x": x}))["y"], x)
            times = [time.perf_counter()]
            for _ in range(count):
                await client.infer("m", {"x": x})
                times.append(time.perf_counter())
            return 1000 * np.diff(times)

    return run(calls())


def streamed_round(server, x, count):
    """The requests are sent ahead, so this gives the mean time between replies, once for each."""
    request, started = grpc_request("m", {"x": x}), time.perf_counter()
    for reply in server.stub.ModelStreamInfer(iter([request] * count)):
        assert not reply.error_message
    took = time.perf_counter() - started
    assert np.array_equal(read_grpc(reply.infer_response)["y"], x)
    return [1000 * took / count] * count


print("| Tensor | Protocol | Client | AsyncClient | tritonclient | One stream |")
with (
    tempfile.TemporaryDirectory() as folder,
    Server("--model_name", "m", "--model_path", models.identity(Path(folder, "m.onnx"))) as server,
):
    for size, x, count in (("40 bytes", np.ones((1, 10), "f"), 200), ("6 MB", np.ones((1500, 1000), "f"), 10)):
        for scheme, module, address in (
            ("http", tritonclient.http, server.rest_address),
            ("grpc", tritonclient.grpc, server.grpc_address),
        ):
            with Client(url := f"{scheme}://{address}") as ours, module.InferenceServerClient(address) as theirs:
                rounds = [
                    partial(one_round, partial(with_ours, ours)),
                    partial(awaited_round, url),
                    partial(one_round, partial(with_triton, module, theirs)),
                    *[partial(streamed_round, server)] * (scheme == "grpc"),
                ]
                times = medians({each: partial(each, x, count) for each in rounds}, ROUNDS, pooled=True)
                print(f"| {size} | {scheme} |", *(f"{each:.2f} |" for each in times.values()), flush=True)
