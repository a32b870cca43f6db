"""What verification adds to a start. `bench/run start [CHECKOUT]` also times another checkout, such as a release."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import hub, models
from harness.server import Server
from memory import megabytes

ROUNDS = 11


def start(path, flags, env):
    """Seconds to ready, and megabytes in all processes a moment later."""
    started = time.perf_counter()
    with Server("--model_name", "m", "--model_path", path, *flags, env=env) as server:
        seconds = time.perf_counter() - started
        time.sleep(0.5)
        return seconds, megabytes(server)


with tempfile.TemporaryDirectory() as folder:
    paths = {"tiny": models.adder(Path(folder, "tiny.onnx")), "ResNet-50": hub.resnet50(Path(folder, "resnet.onnx"))}
    measured = defaultdict(list)
    for turn in range(ROUNDS):
        cache = {"XDG_CACHE_HOME": f"{folder}/cache-{turn}"}
        kinds = {"first start": ([], cache), "second start": ([], cache), "verify off": (["--verify", "off"], cache)}
        kinds |= {other: ([], {"PYTHONPATH": f"{other}/server:{other}/client"}) for other in sys.argv[1:]}
        for model, path in paths.items():
            for kind, (flags, env) in kinds.items():
                measured[model, kind].append(start(path, flags, env))
for (model, kind), runs in measured.items():
    seconds, held = map(statistics.median, zip(*runs, strict=True))
    print(f"{model}, {kind}: ready after {seconds:.2f} s, holding {held:.0f} MB")
