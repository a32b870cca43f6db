"""Microseconds per call on each engine as a model grows, which is how SMALL_MODEL_BYTES was chosen."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from corkage import Tensor
from harness import hub, models
from turns import medians

ROWS = (1, 16, 128)


def perceptron(path, width):
    """Four dense layers."""
    weights = {f"w{layer}": models.dense_weights(layer, width) / np.float32(width**0.5) for layer in range(4)}
    nodes = [
        each
        for layer, (source, target) in enumerate(zip(["x", "a", "b", "c"], ["a", "b", "c", "y"], strict=True))
        for each in [("MatMul", f"{source} w{layer}", f"m{layer}"), ("Relu", f"m{layer}", target)]
    ]
    return models.save_onnx(path, nodes, {"x": ("FP32", [None, width])}, {"y": ("FP32", [None, width])}, weights)


def microseconds(slot, inputs):
    """As in a server, there is a pause between calls, in which an engine's threads may fall asleep."""
    times = []
    for _ in range(6):
        time.sleep(2e-4)
        started = time.perf_counter()
        slot(inputs)
        times.append(1e6 * (time.perf_counter() - started))
    return times[2:]


def print_row(label, path, inputs_for):
    slots = [models.compiled(path, backend=backend).new_slot() for backend in ("openvino", "onnxruntime")]
    measures = {(rows, slot): partial(microseconds, slot, inputs_for(rows)) for rows in ROWS for slot in slots}
    times = medians(measures, 9, warm_up_rounds=1, pooled=True)
    print(
        f"| {label} |", *(f"{times[rows, slots[0]]:,.0f}; {times[rows, slots[1]]:,.0f} |" for rows in ROWS), flush=True
    )


print("| OpenVINO; ONNX Runtime |", *(f"{rows} rows |" for rows in ROWS))
with tempfile.TemporaryDirectory() as folder:
    for width in (32, 256, 512, 724, 1000, 1448, 2048):
        path = perceptron(Path(folder, "m.onnx"), width)
        print_row(
            f"{path.stat().st_size / 2**20:.2g} MiB", path, lambda rows, n=width: [Tensor("x", np.ones((rows, n), "f"))]
        )
tokens = ["input_ids", "attention_mask", "token_type_ids"]
minilm = Path(hub.download(hub.MINILM, "onnx/model.onnx"))
print_row("MiniLM", minilm, lambda rows: [Tensor(name, np.ones((rows, 16), np.int64)) for name in tokens])
