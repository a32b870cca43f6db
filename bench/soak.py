"""Mixed valid, invalid and cancelled requests on every protocol, while models reload and processes are killed.

    bench/run soak [MINUTES [FLAG...]]

It fails on a wrong answer, and on an error that is not explained by a kill. One worker is never killed, so that what it
leaks would show.
"""

import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import psutil
from tritonclient.grpc import service_pb2_grpc

import corkage_client
from harness import models
from harness.calls import EVERY_TRANSPORT, Refused, grpc_request, head, post, refusal
from harness.handlers import Stream, event_stream, handler
from harness.pipelines import node, pipeline
from harness.server import Server, write_config
from harness.tfs import TFS_TRANSPORTS

CLIENTS, CALLS_PER_CONNECTION, DISTURBANCE_SECONDS = 4, 200, 5
# How long after a kill a call may still fail for it. A client notices a dead connection only when it next uses it.
AFTERMATH_SECONDS = 5
# What each adds to its input. `swapped` adds the number of its version.
AMOUNTS = {"onnx": 1, "openvino": 2, "python": 3, "chain": 4}
PORTS = "declared_inputs = {'x': ('FP32', [-1, -1])}\ndeclared_outputs = {'y': ('FP32', [-1, -1])}"


def configure(folder):
    any_shape = {"shape": [None, None]}
    config = {
        "onnx": {"base_path": models.adder(folder / "a.onnx", 1, **any_shape), "dynamic_batching": {}},
        "openvino": {"base_path": models.adder(folder / "b.onnx", 2, **any_shape), "backend": "openvino"},
        "python": {"base_path": handler(folder / "p/p.py", "return [Tensor('y', np.asarray(inputs[0]) + 3)]", PORTS)},
        "endless": {"base_path": handler(folder / "e/e.py", "while True:\n    yield inputs")},
        "swapped": {"base_path": models.adder(folder / "swapped/1/m.onnx", 1, **any_shape).parents[1]},
    }
    chain = pipeline("chain", node("a", "onnx", x="request.x"), node("b", "python", x="a.y"), y="b.y")
    return write_config(folder / "config.json", config, pipeline_config_list=[chain])


def valid(connection, x):
    name, call = random.choice(list(AMOUNTS)), random.choice([*EVERY_TRANSPORT, *TFS_TRANSPORTS])
    assert np.array_equal(call(connection, name, {"x": x})["y"], x + AMOUNTS[name])


def while_swapped(connection, x):
    answer = random.choice(EVERY_TRANSPORT)(connection, "swapped", {"x": x})
    assert np.array_equal(answer["y"], x + int(answer.version))


def large_or_shared(connection, x):
    name, x = random.choice(list(AMOUNTS)), np.tile(x, random.randint(100, 3000))
    assert np.array_equal(random.choice(connection.sdk).infer(name, {"x": x})["y"], x + AMOUNTS[name])


def invalid(connection, x):
    name, inputs = random.choice([("onnx", {"z": x}), ("chain", {"x": x[None]}), (f"m{random.random()}", {"x": x})])
    refused = refusal(random.choice([*EVERY_TRANSPORT[:-1], *TFS_TRANSPORTS]), connection, name, inputs)
    if refused.status not in (400, 404):
        raise refused
    assert post(connection, "openvino", {"inputs": [head("x", x)]}, b"short").status_code == 400


def cancelled(connection, x):
    connection.stub.ModelInfer.future(grpc_request("chain", {"x": x})).cancel()
    with Stream(connection) as stream:
        stream.send(grpc_request("endless", {"x": x}))
        if isinstance(reply := stream.next(), str):
            raise Refused(None, reply)
    with event_stream(connection, "endless", {"x": x}) as (_, events):
        next(events, None)
    with socket.create_connection(("127.0.0.1", connection.rest_port)) as cut_off:
        cut_off.sendall(
            b"POST /v2/models/onnx/infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: 999999\r\n\r\n" + bytes(99999)
        )


class Soak:
    def __init__(self, server, folder, seconds):
        self.server, self.folder, self.end = server, folder, time.monotonic() + seconds
        self.counts, self.faults, self.killed_at = Counter(), [], 0
        self.elder = self.workers()[0]

    def workers(self):
        return self.server.children_running("workers.worker")

    def elders_handlers(self):
        own = self.elder.children(recursive=True)
        return [each for each in self.server.children_running("python/launcher.py") if each in own]

    def keep_calling(self):
        server, options = self.server, [("grpc.use_local_subchannel_pool", 1)]
        while time.monotonic() < self.end:
            opened_at = time.monotonic()
            with (
                httpx.Client(base_url=server.http.base_url, trust_env=False, timeout=60) as http,
                grpc.insecure_channel(server.grpc_address, options) as channel,
                corkage_client.Client(f"grpc://{server.grpc_address}", retries=0) as plain,
                corkage_client.Client(f"http://{server.rest_address}", retries=0, shared_memory=True) as sharing,
            ):
                stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                connection = SimpleNamespace(http=http, channel=channel, stub=stub, sdk=[plain, sharing])
                connection.rest_port = server.rest_port
                for _ in range(CALLS_PER_CONNECTION):
                    self.call_once(connection, opened_at)

    def call_once(self, connection, opened_at):
        (kind,) = random.choices([valid, while_swapped, large_or_shared, invalid, cancelled], [60, 15, 5, 15, 5])
        x = np.random.default_rng().integers(1000, size=(random.randint(1, 4), random.randint(1, 50))).astype("f")
        try:
            kind(connection, x)
            self.counts[kind.__name__] += 1
        except (Refused, httpx.TransportError, grpc.RpcError, corkage_client.Error, OSError) as error:
            if self.killed_at + AFTERMATH_SECONDS > min(opened_at, time.monotonic()):
                self.counts["failed after a kill"] += 1
            else:
                self.faults.append(
                    f"{kind.__name__}, {time.monotonic() - self.killed_at:.0f} s after a kill: {error!r}"
                )
        except Exception as error:
            self.faults.append(f"WRONG in {kind.__name__}: {error!r}")

    def disturb(self, turn):
        """Mostly reloads, so that there are long stretches in which nothing may fail."""
        if turn % 6:
            models.adder(self.folder / "draft/m.onnx", turn + 1, shape=[None, None])
            (self.folder / "draft").rename(self.folder / f"swapped/{turn + 1}")
            httpx.post(f"{self.server.http.base_url}/v1/config/reload", trust_env=False, timeout=60).raise_for_status()
            self.counts["reloads"] += 1
            return
        self.killed_at, kind = time.monotonic(), "workers" if turn % 12 else "handlers"
        younger = [worker for worker in self.workers() if worker != self.elder]
        random.choice(younger if kind == "workers" else self.elders_handlers()).kill()
        self.counts[f"{kind} killed"] += 1

    def levels(self):
        def of(process):
            segments = Path(f"/proc/{process.pid}/maps").read_text().count("memfd:corkage")
            return f"{process.memory_info().rss // 10**6} MB, {process.num_threads()}, {process.num_fds()}, {segments}"

        named = len(list(Path("/dev/shm").glob("corkage-*")))
        return f"{of(psutil.Process(self.server.process.pid))} | {of(self.elder)} | {named}"


if __name__ == "__main__":
    minutes, flags = min(float(sys.argv[1]), 120) if sys.argv[1:] else 20, sys.argv[2:]
    with tempfile.TemporaryDirectory() as temporary:
        flags += ["--workers", 2, "--allow_shared_memory", "--metrics_enable"]
        with Server("--config_path", configure(Path(temporary)), *flags) as server:
            soak = Soak(server, Path(temporary), minutes * 60)
            clients = [threading.Thread(target=soak.keep_calling) for _ in range(CLIENTS)]
            for client in clients:
                client.start()
            print("| Minute | Supervisor: memory, threads, files, segments | The worker that lives on | In /dev/shm |")
            for turn in range(1, int(minutes * 60 / DISTURBANCE_SECONDS) + 1):
                time.sleep(max(0, soak.end - minutes * 60 + turn * DISTURBANCE_SECONDS - time.monotonic()))
                if turn % 24 == 0:
                    print(f"| {turn * DISTURBANCE_SECONDS // 60} | {soak.levels()} |", flush=True)
                soak.disturb(turn)
            for client in clients:
                client.join()
            print(dict(soak.counts), f"bytes in flight: {server.metric('corkage_bytes_in_flight'):.0f}")
            print(*Counter(soak.faults).most_common(20), f"{len(soak.faults)} faults", sep="\n")
            print(f"{server.log.count('Traceback')} tracebacks in the log")
    sys.exit(bool(soak.faults))
