"""Time to ready, and memory when idle, with one tiny model."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from harness import models
from harness.server import Server

seconds, megabytes = [], []
with tempfile.TemporaryDirectory() as folder:
    path = models.adder(Path(folder, "tiny.onnx"))
    for _ in range(7):
        started = time.perf_counter()
        with Server("--model_name", "tiny", "--model_path", path) as server:
            seconds.append(time.perf_counter() - started)
            time.sleep(2)
            processes = [psutil.Process(server.process.pid), *server.children()]
            megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)
print(f"Ready after {statistics.median(seconds):.2f} s, holding {statistics.median(megabytes):.0f} MB")
