"""Milliseconds per call, from array to array, for this client and for tritonclient against one server."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http

from corkage_client import Client
from harness import models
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
                calls = partial(with_ours, ours), partial(with_triton, module, theirs)
                times = medians(
                    {call: partial(one_round, call, x, count // ROUNDS) for call in calls}, ROUNDS, pooled=True
                )
                print(f"| {size} | {scheme} |", *(f"{each:.2f} |" for each in times.values()), flush=True)
