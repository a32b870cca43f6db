"""What a server does when requests arrive at ten times the rate that it can serve."""

import asyncio
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from corkage.tools.benchmarking.load_generation import at_rate
from corkage_client import AsyncClient, Unavailable
from harness.server import Server, write_config
from lab import MODELS, prepare
from load import keep_calling, run

SECONDS, IMAGE = 30, np.random.default_rng(0).random((1, 3, 224, 224), "f")
# Past this the client has fallen behind. It would spend the cores on its own backlog, and never catch up.
MOST_OPEN = 256
LIMITS = {"max_queue_size 16": ({"max_queue_size": 16}, []), "32 MiB in flight": ({}, ["--max_bytes_in_flight", 2**25])}


async def overload(url, process):
    async with AsyncClient(url, retries=0, timeout=60) as client:
        started = time.monotonic()
        await asyncio.gather(*(client.infer("m", IMAGE) for _ in range(15)))
        capacity, latencies, room = 15 / (time.monotonic() - started), defaultdict(list), asyncio.Semaphore(MOST_OPEN)

        async def call():
            if room.locked():
                return
            sent, outcome = time.monotonic(), "served"
            try:
                async with room:
                    await client.infer("m", IMAGE)
            except Unavailable:
                outcome = "refused"
            latencies[outcome].append(1000 * (time.monotonic() - sent))

        memory = keep_calling(lambda: process.memory_info().rss // 10**6, [10] * (SECONDS // 10))
        summary, readings = await asyncio.gather(at_rate(call, 10 * capacity, SECONDS), memory)
    assert not summary["failed"], summary["errors"]
    offered, held = sum(map(len, latencies.values())) / SECONDS, [reading.answer for reading in readings]
    print(f"  {url[:4]}: capacity {capacity:.1f}/s, offered {offered:.0f}/s; MB each 10 s", *held)
    for outcome, times in latencies.items():
        print(f"    {outcome} {len(times)}: p50 {np.median(times):.0f} ms, p99 {np.percentile(times, 99):.0f} ms")


if __name__ == "__main__":
    prepare([], ["resnet50"])
    for label, (settings, flags) in LIMITS.items():
        print(label)
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(
                Path(folder, "config.json"), {"m": {"base_path": MODELS / "resnet50.onnx"} | settings}
            )
            with Server("--config_path", config, *flags) as server:
                for url in (f"http://{server.rest_address}", f"grpc://{server.grpc_address}"):
                    run(overload(url, psutil.Process(server.process.pid)))
