"""What spot checks cost, and whether real models raise false alarms.

bench/run spot_checks cost [--rounds 300]
bench/run spot_checks alarms [--answers 1000] [--only resnet,minilm,detr]
"""

import argparse
import shutil
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

import h2load
import traffic
from harness import hub
from harness.calls import grpc_raw, strings
from harness.forking.patches import patched_with
from harness.server import Server, wait_until, write_config
from harness.text_models import embed
from lab import MODELS, prepare
from memory import megabytes
from real_requests import manual_sections, views_of_photographs
from turns import in_turns
from workloads import WORKLOADS, call, serving

CHECKER = "corkage.accuracy.spot_check_host"
EVERY_ANSWER = "from corkage.serving import sampler\nsampler.FIRST_ANSWERS = 10**6"
RANDOM = np.random.default_rng(0)


def cost(workload, rounds):
    """The rounds are short and many, and each server goes first in half of them."""
    model, protocol, _ = WORKLOADS[workload]
    prepare([], [model])
    with serving("corkage", [model]) as checked, serving("corkage:VERIFY=off", [model]) as unchecked:
        size, servers = call(checked, model, protocol)[1], {"on": checked, "off": unchecked}
        measures = {name: partial(h2load.rate, each, workload, 0.1, size) for name, each in servers.items()}
        in_turns(measures, 2)
        wait_until(lambda: checked.runtime(model)["spot_checks"]["checked"] >= 32)
        wait_until(lambda: not checked.children_running(CHECKER))
        started = time.monotonic()
        halves = [in_turns(dict(order(measures.items())), rounds // 2) for order in (list, reversed)]
        ratios = [on / off for half in halves for on, off in zip(half["on"], half["off"], strict=True)]
        seconds, error = (
            time.monotonic() - started,
            np.std([np.median(RANDOM.choice(ratios, rounds)) for _ in range(999)]),
        )
        wait_until(lambda: not checked.children_running(CHECKER))
        print(f"{workload}: {np.median(ratios):.3f} +- {error:.3f} of the rate without checks,", end=" ")
        print(f"{checked.runtime(model)['spot_checks']['checked']} checked in {seconds:.0f} s,", end=" ")
        print(f"{megabytes(checked):.1f} MB afterwards against {megabytes(unchecked):.1f}", flush=True)


def resnet(folder, count):
    prepare([], ["resnet50"])
    paths = views_of_photographs(folder / "photos", count, seed=2, size=(640, 480))
    calls = [partial(grpc_raw, model="m", inputs={"image": strings(path.read_bytes())}) for path in paths]
    return {"base_path": MODELS / "resnet50.onnx"} | traffic.FROM_JPEG, calls


def detr(folder, count):
    """It gets the photographs at several sizes, as tensors."""

    def ask(path, size, server):
        rgb = cv2.resize(cv2.imread(path), size, interpolation=cv2.INTER_AREA)[..., ::-1]
        pixels = (rgb - traffic.FROM_JPEG["mean"]) / traffic.FROM_JPEG["scale"]
        grpc_raw(server, "m", {"image": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], "f")})

    paths, sizes = (
        views_of_photographs(folder / "photos", count, seed=3, size=(640, 480)),
        [(320, 240), (300, 300), (256, 352)],
    )
    calls = [partial(ask, path, sizes[index % 3]) for index, path in enumerate(paths)]
    return {"base_path": hub.detr(folder / "detr.onnx"), "backend": "openvino"}, calls


def minilm(folder, count):
    (home := folder / "minilm").mkdir()
    for name in ("onnx/model.onnx", "tokenizer.json", "config.json"):
        shutil.copy(hub.download(hub.MINILM, name), home)
    texts = (text for _, own in manual_sections(2 * count) for text in own)
    return {"base_path": home, "pooling": "MEAN"}, [
        partial(embed, model="m", texts=text) for text in islice(dict.fromkeys(texts), count)
    ]


def alarms(prepare_model, count):
    with tempfile.TemporaryDirectory() as temporary:
        settings, calls = prepare_model(folder := Path(temporary), count)
        config = write_config(folder / "config.json", {"m": settings})
        with Server("--config_path", config, env=patched_with(EVERY_ANSWER, folder)) as server:

            def dealt_with(least):
                tally = server.runtime("m")["spot_checks"]
                return tally["checked"] + tally["skipped"] >= least or tally["different"]

            for sent, ask in enumerate(calls):
                # No answer is dropped for want of room.
                wait_until(partial(dealt_with, sent - 24))
                ask(server)
            wait_until(partial(dealt_with, len(calls)))
            runtime = server.runtime("m")
            print(f"{prepare_model.__name__} on {runtime['backend']}: {runtime['spot_checks']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "alarms"])
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--answers", type=int, default=1000)
    parser.add_argument("--only", default="resnet,minilm,detr")
    args = parser.parse_args()
    for chosen in ("tiny-json-1", "tiny-json", "minilm-grpc") if args.what == "cost" else ():
        cost(chosen, args.rounds)
    for chosen in args.only.split(",") if args.what == "alarms" else ():
        alarms({"resnet": resnet, "minilm": minilm, "detr": detr}[chosen], args.answers)
