"""What a stated accuracy gains, beside the other servers in FP32 and in their own 8-bit modes.

    bench/run accuracy [--only embed,rerank,resnet] [--seconds 2] [--rounds 7]

A rate is the median round, and a ratio the median of the rounds' own ratios to the better peer in FP32.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import traffic
from harness.server import wait_until
from lab import prepare
from load import run
from real_requests import is_close, jpeg_requests, manual_sections, views_of_photographs
from text.contenders import install, running
from text_tasks import WORKLOADS, texts_a_second
from turns import in_turns

STATED = {"embed": "cosine=0.995", "rerank": "difference=0.03"}
PEERS = ["llama", "infinity:BATCH=4"]
TOP_CLASSES = (0.8, 0.95)


def show(workload, measures, peers, rounds, exactness):
    rates = in_turns(measures, rounds, warm_up_rounds=1)
    best = max(peers, key=lambda name: statistics.median(rates[name]))
    for name, own in rates.items():
        ratio = np.median(np.divide(own, rates[best]))
        print(f"| {workload} | {name} | {statistics.median(own):.1f} | {ratio:.2f} | {exactness[name]} |", flush=True)


def settled(runtime):
    accuracy = wait_until(lambda: (found := runtime()["accuracy"])["is_settled"] and found, seconds=900)
    print(f"Chosen: {accuracy['summary']}", [(each["precision"], each["speed"]) for each in accuracy["tried"]])


def still_on_its_rung(runtime):
    print(f"Afterwards: {runtime['accuracy']['chosen']}, with spot checks {runtime['spot_checks']}")


def answers(server, model):
    """To the manual's sentences, which no server was calibrated on. A section's title is its query."""
    if model == "embed":
        vectors = np.vstack([run(server.embed(texts)) for _, texts in manual_sections()])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.hstack([run(server.rerank(texts, title)) for title, texts in manual_sections()])


def exactness_on_text(name, contenders, model):
    """The peers score pairs in their own ways, so each is compared with itself in FP32."""
    exact = name.split(":INT8")[0].split(":ACCURACY")[0]
    if exact == name:
        return ""
    wanted, given = answers(contenders[exact], model), answers(contenders[name], model)
    if model == "embed":
        return f"cosine {np.vecdot(wanted, given).min():.4f} at the least"
    if name.startswith("llama"):
        wanted, given = 1 / (1 + np.exp(-wanted)), 1 / (1 + np.exp(-given))
    return f"difference {np.abs(wanted - given).max():.3f} at the most"


def compare_on_text(model, seconds, rounds):
    install()
    ours = f"corkage:ACCURACY={STATED[model]}"
    with running(["corkage", ours, *PEERS, *(f"{each}:INT8=1" for each in PEERS)], model) as contenders:
        settled(lambda: run(contenders[ours].runtime(model)))
        exactness = {name: exactness_on_text(name, contenders, model) for name in contenders}
        for workload in WORKLOADS[model]:

            def measure(contender, turns, workload=workload):
                return texts_a_second(model, workload, contender, seconds, next(turns))

            measures = {name: partial(measure, each, count()) for name, each in contenders.items()}
            show(workload, measures, PEERS, rounds, exactness)
        still_on_its_rung(run(contenders[ours].runtime(model)))


def compare_on_photographs(seconds, rounds):
    prepare(["triton-py"], ["tiny", "resnet50"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        views_of_photographs(samples := Path(folder, "samples"), 200, seed=0)
        paths, kept = views_of_photographs(Path(folder, "sent"), 100, seed=1), {}

        def note_top_class(name, expected, actual):
            kept.setdefault(name, []).append(actual.argmax() == expected.argmax())

        settings = traffic.RESNET | traffic.FROM_JPEG | {"plugin_config": {"NUM_STREAMS": traffic.CORES}}
        ours = partial(traffic.corkage, "resnet50-jpeg", callers=4)
        peers = traffic.tritons("resnet50-jpeg", jpeg_requests(paths, partial(is_close, tolerance=1), shape=(1, 1)), 4)
        starts = {"Corkage": ours(settings, jpeg_requests(paths, is_close))} | peers
        contenders, runtimes = {name: stack.enter_context(start) for name, start in starts.items()}, {}
        for share in TOP_CLASSES:
            name, stated = f"Corkage, top_class {share}", {"accuracy": {"top_class": share}, "verify_inputs": [samples]}
            requests = jpeg_requests(paths, partial(note_top_class, name))
            contenders[name] = stack.enter_context(ours(settings | stated, requests))
            runtimes[name] = partial(contenders[name].server.runtime, "resnet50-jpeg")
            settled(runtimes[name])
        measures = {name: lambda each=each: each.run(seconds).rate for name, each in contenders.items()}
        show("resnet-jpeg", measures, peers, rounds, dict.fromkeys(contenders, ""))
        for name, runtime in runtimes.items():
            print(f"{name}: {np.mean(kept[name]):.1%} of {len(kept[name])} answers kept the top class")
            still_on_its_rung(runtime())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="embed,rerank,resnet")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| Workload | Server | Texts or images a second | Of the better peer | Against FP32 |")
    for chosen in args.only.split(","):
        compare = compare_on_photographs if chosen == "resnet" else partial(compare_on_text, chosen)
        compare(args.seconds, args.rounds)
