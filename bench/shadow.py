"""What a shadow costs the replies, for a model that is mostly overhead and for one that fills the cores."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from grpc_load import grpc_round, request
from harness import models
from harness.calls import grpc_raw
from harness.server import Server, wait_until, write_config
from load import keep_calling, run
from turns import medians

WIDTHS = {"16 kB": 64, "17 MB": 2048}
ROUNDS, SECONDS, PACED_CALLS, PAUSE_SECONDS = 7, 1, 50, 0.02


def paced(server, name, x):
    """The median milliseconds of calls that leave the machine time to spare."""
    calls = run(keep_calling(partial(grpc_raw, server, name, {"x": x}), [PAUSE_SECONDS] * PACED_CALLS))
    return statistics.median(call.milliseconds for call in calls)


def flat_out(clients, server, name, x):
    check = partial(np.testing.assert_allclose, desired=models.dense_answer(x), atol=1e-4)
    return grpc_round(server, [request(name, {"x": x}, check)], clients, SECONDS, warm_up=0.5).rate


def copies(server):
    """Those compared and those dropped, once the shadow has caught up."""

    def counts():
        shadow, (stats,) = (
            server.runtime("shadowed")["shadow"],
            server.get("/v2/models/shadowed/versions/1/stats")["model_stats"],
        )
        is_done = shadow["compared"] + shadow["dropped"] == stats["inference_stats"]["success"]["count"]
        return is_done and (shadow["compared"], shadow["dropped"])

    return np.array(wait_until(counts))


def until_caught_up(measure, server, name, x):
    figure = measure(server, name, x)
    copies(server)
    return figure


LOADS = {"paced, ms": paced, "1 client, per s": partial(flat_out, 1), "16 clients, per s": partial(flat_out, 16)}
for size, width in WIDTHS.items():
    with tempfile.TemporaryDirectory() as temporary:
        folder, row = Path(temporary), np.random.default_rng(0).random((1, width), "f")
        versions = [models.dense(folder / f"{version}/model.onnx", width=width) for version in (1, 2)]
        entries = {"alone": {"base_path": versions[0]}, "shadowed": {"base_path": folder, "routing": {"shadow": 2}}}
        with Server("--config_path", write_config(folder / "config.json", entries)) as running:
            grpc_raw(running, "shadowed", {"x": row})
            for title, measure in LOADS.items():
                before = copies(running)
                turns = {name: partial(until_caught_up, measure, running, name, row) for name in entries}
                alone, shadowed = medians(turns, ROUNDS).values()
                compared, dropped = copies(running) - before
                figures = f"{alone:.4g} alone, {shadowed:.4g} with a shadow, {compared / (compared + dropped):.0%}"
                print(f"{size}, {title}: {figures} compared", flush=True)
