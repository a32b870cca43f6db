"""The most that an engine can do on a workload with no server around it."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

from corkage import Tensor
from corkage.devices.cpu_budget import usable_cores
from harness.models import compiled
from lab import MODELS
from workloads import WORKLOADS, inputs_for


def rows_per_second(model, batches, seconds):
    """Each stream runs all the batches, again and again."""
    batches = [[Tensor(port.name, batch[port.name]) for port in model.inputs] for batch in batches]

    def work(slot):
        slot(batches[0])
        started, rows = time.perf_counter(), 0
        while (took := time.perf_counter() - started) < seconds:
            rows += sum(slot(inputs)[0].shape[0] for inputs in batches)
        return rows / took

    slots = [model.new_slot() for _ in range(model.streams)]
    with ThreadPoolExecutor(len(slots)) as pool:
        return sum(pool.map(work, slots))


def in_fp32(name, backend, streams):
    properties = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": streams}
    return compiled(MODELS / f"{name}.onnx", backend=backend, plugin_config=properties)


def sorted_batches(sentences, waiting, rows):
    """Sorts as many sentences as can wait at once by length, and pads each batch of them to its longest."""
    for start in range(0, len(sentences), waiting):
        by_length = sorted(sentences[start : start + waiting], key=lambda inputs: inputs["input_ids"].size)
        for batch in (by_length[first : first + rows] for first in range(0, len(by_length), rows)):
            longest = batch[-1]["input_ids"].size
            yield {
                name: np.stack([np.pad(each[name][0], (0, longest - each[name].size)) for each in batch])
                for name in batch[0]
            }


def limit(workload, seconds=1):
    """The best of one stream and one per core, with every client's row in a batch, on the engines that auto takes."""
    name, _, clients = WORKLOADS[workload]
    backends = {"tiny": ["onnxruntime"], "mlp": ["onnxruntime", "openvino"]}.get(name, ["openvino"])
    rates = []
    for backend, streams in product(backends, {1, min(usable_cores(), clients)}):
        model = in_fp32(name, backend, streams)
        batch = {key: np.repeat(row, clients // streams, axis=0) for key, row in inputs_for(name).items()}
        rates.append(statistics.median(rows_per_second(model, [batch], seconds) for _ in range(3)))
    return max(rates)
