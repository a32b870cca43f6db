"""Many models, load cycles, and the stall that a load causes."""

import asyncio
import tempfile
import time
from functools import partial
from itertools import repeat
from pathlib import Path

import openvino as ov
import psutil

from harness import hub, models
from harness.configurable_server import ConfigurableServer
from harness.server import Server, write_config
from harness.traffic import amount
from load import beside, run

MODELS, POLL_SECONDS, CYCLES = 200, 30, 50


def many_models(folder):
    for kind, build, name in (("ONNX", models.dense, "model.onnx"), ("IR", models.ir_dense, "model.xml")):
        for index in range(MODELS):
            build(folder / kind / f"m{index}/1" / name, index)
        config = write_config(folder / kind / "config.json", {f"m{index}": {} for index in range(MODELS)})
        for flag, path in (("--config_path", config), ("--model_repository_path", folder / kind)):
            started = time.perf_counter()
            with Server(flag, path) as server:
                ready = time.perf_counter() - started
                assert len(server.http.post("/v2/repository/index", json={"ready": True}).json()) == MODELS
                process = psutil.Process(server.process.pid)
                # Files that were just written are looked at more closely.
                time.sleep(3)
                process.cpu_percent()
                time.sleep(POLL_SECONDS)
                print(
                    f"{MODELS} {kind} models by {flag}: ready after {ready:.1f} s, polling takes "
                    f"{process.cpu_percent():.1f}% of a core, {process.memory_info().rss / 1e6:.0f} MB, "
                    f"{process.num_threads()} threads",
                    flush=True,
                )


def cycles(site, folder):
    processes = [psutil.Process(site.server.process.pid)]
    path = models.dense(folder / "cycled.onnx", width=2048)
    for backend in ("openvino", "onnxruntime"):
        megabytes = []
        for _ in range(CYCLES):
            assert site.serve(cycled={"base_path": path, "backend": backend}).status_code == 201
            assert site.serve().status_code == 201
            megabytes.append([each.memory_info().rss // 10**6 for each in (*processes, *site.server.children())])
        print(
            f"MB (server, load probe) after cycles 5, 25 and 50 of 17 MB on {backend}:",
            *(megabytes[n] for n in (4, 24, -1)),
        )


def stalls(site, folder):
    resnet = hub.resnet50(folder / "resnet.onnx")
    steady = {"base_path": models.adder(folder / "steady.onnx")}
    site.serve(steady=steady)
    loads = {
        "nothing": None,
        "ResNet-50 as IR": {"base_path": models.save_ir(folder / "resnet.xml", ov.Core().read_model(resnet))},
        "ResNet-50 as ONNX on OpenVINO": {"base_path": resnet},
        "ResNet-50 on ONNX Runtime": {"base_path": resnet, "backend": "onnxruntime"},
    }
    for what, settings in loads.items():

        def load_three_times(settings=settings):
            for _ in range(3):
                time.sleep(0.5)
                assert not settings or site.serve(steady=steady, big=settings).status_code == 201
                site.serve(steady=steady)

        _, calls = run(beside(asyncio.to_thread(load_three_times), partial(amount, site.server, "steady"), repeat(0)))
        longest = max(call.milliseconds for call in calls)
        print(f"Longest call to another model while loading {what}: {longest:.0f} ms", flush=True)


with tempfile.TemporaryDirectory() as temporary:
    many_models(Path(temporary))
    shared = ConfigurableServer(Path(temporary), "--file_system_poll_wait_seconds", 0)
    with shared.server:
        cycles(shared, Path(temporary))
        stalls(shared, Path(temporary))
