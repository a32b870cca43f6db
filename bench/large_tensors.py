"""Time and peak memory for an Identity model as its tensor grows, on each way of sending it."""

import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from corkage_client import Client
from harness import models
from harness.server import Server
from memory import reset_peak, status_bytes

# The server's flags, the scheme, and whether the client shares memory.
ROUTES = {
    "REST, binary": ([], "http", False),
    "gRPC": ([], "grpc", False),
    "gRPC on grpcio": (["--grpc_transport", "grpcio"], "grpc", False),
    "Shared memory, called over gRPC": (["--allow_shared_memory"], "grpc", True),
}
CALLS = {600_000: 300, 6_000_000: 60, 256_000_000: 3}


def measure(server, client, size, calls):
    x, times = np.ones((1, size // 4), "f"), []
    reset_peak(server)
    before, peak = status_bytes(server, "VmRSS"), None
    for _ in range(calls):
        started = time.perf_counter()
        y = client.infer("m", x)["y"]
        times.append(1000 * (time.perf_counter() - started))
        peak = peak or status_bytes(server, "VmHWM")
        assert np.array_equal(x, y)
    return f"{statistics.median(times):.1f} ms, {(peak - before) / size:.1f}x"


def with_tritonclient(server, x):
    """Its users make their tensors in the region and read them there, so the client copies nothing."""
    sent, shared = (triton.InferInput("x", x.shape, "FP32") for _ in range(2))
    output = triton.InferRequestedOutput("y")
    sent.set_data_from_numpy(x), shared.set_shared_memory("r", x.nbytes)
    output.set_shared_memory("r", x.nbytes, x.nbytes)
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm") as file,
        triton.InferenceServerClient(server.grpc_address) as client,
    ):
        Path(file.name).write_bytes(x.tobytes() + bytes(x.nbytes))
        client.register_system_shared_memory("r", Path(file.name).name, 2 * x.nbytes)
        calls = lambda: client.infer("m", [sent]), lambda: client.infer("m", [shared], outputs=[output])
        times = [1000 * statistics.median(timeit.repeat(call, number=1, repeat=60)) for call in calls]
        assert file.read() == 2 * x.tobytes()
    return times


print("| | 600 KB | 6 MB | 256 MB |\n|---|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    model = models.identity(Path(folder, "m.onnx"))
    for label, (flags, scheme, shares) in ROUTES.items():
        with Server("--model_name", "m", "--model_path", model, *flags) as server:
            address = server.rest_address if scheme == "http" else server.grpc_address
            with Client(f"{scheme}://{address}", shared_memory=shares) as client:
                client.infer("m", np.ones((1, 1), "f"))
                print(f"| {label} |", *(f"{measure(server, client, *each)} |" for each in CALLS.items()), flush=True)
    with Server("--model_name", "m", "--model_path", model, "--allow_shared_memory") as server:
        sent, shared = with_tritonclient(server, np.ones((1, 1_500_000), "f"))
    print(f"tritonclient, 6 MB: {sent:.1f} ms over gRPC, {shared:.1f} ms with the tensors in shared memory")
