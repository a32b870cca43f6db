"""What verification adds to a start. `bench/run start [CHECKOUT]` also times another checkout, such as a release."""

import argparse
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from harness import hub, models
from harness.server import Server
from launching import code_from
from memory import megabytes
from turns import medians


def start(path, flags, env):
    """Seconds to ready, and megabytes in all processes a moment later."""
    started = time.perf_counter()
    with Server("--model_name", "m", "--model_path", path, *flags, env=env) as server:
        seconds = time.perf_counter() - started
        time.sleep(0.5)
        return seconds, megabytes(server)


def start_cached(path, flags, caches):
    return start(path, flags, {"XDG_CACHE_HOME": next(caches)})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkouts", nargs="*")
parser.add_argument("--rounds", type=int, default=11)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    paths = {"tiny": models.adder(Path(folder, "tiny.onnx")), "ResNet-50": hub.resnet50(Path(folder, "resnet.onnx"))}
    measures = {}
    for model, path in paths.items():
        for kind, flags in {"first start": [], "second start": [], "verify off": ["--verify", "off"]}.items():
            # The starts of one round share a cache, which is empty at first.
            caches = (f"{folder}/cache-{turn}" for turn in count())
            measures[model, kind] = partial(start_cached, path, flags, caches)
        for other in args.checkouts:
            measures[model, other] = partial(start, path, [], code_from(other))
    for (model, kind), (seconds, held) in medians(measures, args.rounds).items():
        print(f"{model}, {kind}: ready after {seconds:.2f} s, holding {held:.0f} MB")
