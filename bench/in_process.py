"""The most that an engine can do on a workload with no server around it."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

from compare import WORKLOADS, inputs_for
from corkage import Tensor
from corkage.devices.cpu_budget import usable_cores
from harness.models import compiled
from lab import MODELS


def rows_per_second(model, rows, name, seconds):
    inputs = [Tensor(port.name, np.repeat(inputs_for(name)[port.name], rows, axis=0)) for port in model.inputs]

    def work(slot):
        slot(inputs)
        started, runs = time.perf_counter(), 0
        while (took := time.perf_counter() - started) < seconds:
            slot(inputs)
            runs += 1
        return runs * rows / took

    slots = [model.new_slot() for _ in range(model.streams)]
    with ThreadPoolExecutor(len(slots)) as pool:
        return statistics.median(sum(pool.map(work, slots)) for _ in range(3))


def limit(workload, seconds=1):
    """The best of one stream and one per core, with every client's row in a batch, on the engines that auto takes."""
    name, _, clients = WORKLOADS[workload]
    backends = {"tiny": ["onnxruntime"], "mlp": ["onnxruntime", "openvino"]}.get(name, ["openvino"])
    rates = []
    for backend, streams in product(backends, {1, min(usable_cores(), clients)}):
        properties = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": streams}
        model = compiled(MODELS / f"{name}.onnx", backend=backend, plugin_config=properties)
        rates.append(rows_per_second(model, clients // streams, name, seconds))
    return max(rates)
