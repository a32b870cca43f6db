"""Real traffic over gRPC, beside Triton's Python backend, with every answer checked.

    bench/run traffic [--only minilm-mixed,...] [--seconds 3] [--rounds 5]

A workload's contenders all run at once and are loaded in turn, round by round. A figure is the median round.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from tritonclient.grpc import service_pb2

import real_requests
from corkage.devices.cpu_budget import usable_cores
from grpc_load import Round, grpc_round
from harness.server import Server, write_config
from in_process import in_fp32, rows_per_second, sorted_batches
from lab import MODELS, prepare
from real_requests import is_close, jpeg_requests, photographs, sentence_requests, tensor_requests
from turns import in_turns
from workloads import serving

CORES = usable_cores()
FP32 = {"INFERENCE_PRECISION_HINT": "f32"}
MINILM = {"base_path": MODELS / "minilm.onnx", "plugin_config": FP32}
PER_CORE = {"plugin_config": FP32 | {"NUM_STREAMS": CORES}}
BATCHES = {"dynamic_batching": {"max_batch_size": 32}}
PADDING = {"inputs": {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}, "trim": ["last_hidden_state"]}
PADDED = {"dynamic_batching": {"max_batch_size": 32, "max_batch_elements": 288, "padding": PADDING}}
RESNET = {"base_path": MODELS / "resnet50.onnx"} | PER_CORE
FROM_JPEG = {"layout": "NHWC:NCHW", "color_format": "RGB:BGR", "mean": real_requests.MEAN, "scale": real_requests.SCALE}


class Contender:
    """A running server, and what it is sent."""

    def __init__(self, server, model, requests, callers):
        self.server, self._model = server, model
        self.run = partial(grpc_round, server, requests, callers)

    def batch_and_engine_ms(self):
        """The mean rows of a run, and a request's share of its time."""
        (counts,) = self.server.stub.ModelStatistics(service_pb2.ModelStatisticsRequest(name=self._model)).model_stats
        in_engine = sum(size.compute_infer.ns for size in counts.batch_stats) / 1e6
        return f"{counts.inference_count / counts.execution_count:.1f}", f"{in_engine / counts.inference_count:.1f}"


class InProcess:
    def __init__(self, model, batches):
        self._model, self._batches = model, batches

    def run(self, seconds):
        return Round(rows_per_second(self._model, self._batches, seconds), [])

    def batch_and_engine_ms(self):
        return f"{statistics.mean(len(batch['input_ids']) for batch in self._batches):.1f}", ""


@contextmanager
def corkage(name, settings, requests, callers, flags=()):
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(Path(folder, "config.json"), {name: settings})
        with Server("--config_path", config, *flags) as server:
            yield Contender(server, name, requests, callers)


@contextmanager
def triton(name, instances, requests, callers):
    # It opens its ports once all its models have loaded, so it is enough to wait for the tiny one.
    spec = f"triton-py:NAMES=tiny {name}:INSTANCES={instances}" + f":OV_THREADS={CORES // instances}" * (instances > 1)
    with serving(spec, ["tiny"]) as server:
        yield Contender(server, name, requests, callers)


def tritons(name, requests, callers):
    return {f"Triton, {n} at once": triton(name, n, requests, callers) for n in sorted({1, max(1, CORES // 2), CORES})}


def minilm(lengths, callers, settings):
    requests = sentence_requests(lengths)
    ours = partial(corkage, "minilm", MINILM | settings, requests, callers)
    return {"Corkage": ours()} | tritons("minilm", requests, callers)


def minilm_mixed():
    lengths, contenders = range(4, 33), {}
    for streams, rows in product(sorted({1, CORES}), (4, 8)):
        batches = list(sorted_batches(list(real_requests.sentences(lengths)), 32, rows))
        engine = InProcess(in_fp32("minilm", "openvino", streams), batches)
        contenders[f"In process, {streams} at once, {rows} rows"] = nullcontext(engine)
    return minilm(lengths, 32, PER_CORE | PADDED) | contenders


def minilm_alone():
    """For one caller, `corkage tune` may well advise ONNX Runtime."""
    ours = partial(corkage, "minilm", MINILM | BATCHES | {"backend": "onnxruntime"}, sentence_requests([16]), 1)
    return {"Corkage, ONNX Runtime": ours()} | minilm([16], 1, BATCHES)


def resnet_jpeg():
    paths, ours = photographs(), partial(corkage, "resnet50-jpeg", callers=4)
    reduced = jpeg_requests(paths, is_close, cv2.IMREAD_REDUCED_COLOR_4)
    # Triton's model rounds each resized pixel to a byte.
    rounded = jpeg_requests(paths, partial(is_close, tolerance=0.5), shape=(1, 1))
    return {
        "Corkage": ours(RESNET | FROM_JPEG, jpeg_requests(paths, is_close)),
        "Corkage, fast_decode": ours(RESNET | FROM_JPEG | {"fast_decode": True}, reduced),
        "Corkage, raw tensors": corkage("resnet50", RESNET, tensor_requests(paths), 4),
    } | tritons("resnet50-jpeg", rounded, 4)


WORKLOADS = {
    "minilm-mixed": minilm_mixed,
    "minilm-four": partial(minilm, [8, 16, 24, 32], 32, BATCHES),
    "resnet-jpeg": resnet_jpeg,
    "minilm-grpc-1": minilm_alone,
    "minilm-grpc": partial(minilm, [16], 16, PER_CORE | {"dynamic_batching": {"max_batch_size": max(1, 16 // CORES)}}),
}


def measure(workload, starts, seconds, rounds):
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(start) for name, start in starts.items()}
        # The first round has every shape compiled.
        measures = {name: partial(each.run, seconds) for name, each in contenders.items()}
        results = in_turns(measures, rounds, warm_up_rounds=1)
        rates = {name: statistics.median(each.rate for each in own) for name, own in results.items()}
        best_triton = max(rate for name, rate in rates.items() if name.startswith("Triton"))
        for name, own in results.items():
            latencies = [latency for each in own for latency in each.milliseconds]
            p99 = f"{np.percentile(latencies, 99):.0f}" if latencies else ""
            figures = [f"{rates[name]:.1f}", f"{rates[name] / best_triton:.2f}", p99]
            figures += contenders[name].batch_and_engine_ms()
            print(f"| {' | '.join([workload, name, *figures])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    prepare(["triton-py"], ["tiny", "minilm", "resnet50"])
    print("| Workload | Server | Requests/s | Of the best Triton | p99, ms | Mean batch | Engine, ms |")
    for chosen in args.only.split(","):
        measure(chosen, WORKLOADS[chosen](), args.seconds, args.rounds)
