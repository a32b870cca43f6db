"""Microseconds per call on each engine as a model grows, which is how SMALL_MODEL_BYTES was chosen."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

from corkage import Tensor
from harness import models


def microseconds(path, backend, x):
    slot = models.compiled(path, backend=backend).new_slot()
    inputs = [Tensor("x", x)]
    return min(timeit.repeat(lambda: slot(inputs), number=200, repeat=9)) / 200 * 1e6


print("| Weights | Rows | OpenVINO | ONNX Runtime |\n|---|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    for width in (32, 128, 256, 512, 1024, 2048):
        path = models.dense(Path(folder, "m.onnx"), width=width)
        for rows in (1, 16):
            times = [microseconds(path, each, np.ones((rows, width), "f")) for each in ("openvino", "onnxruntime")]
            print(f"| {width * width * 4 // 1024} KiB | {rows} | {times[0]:.0f} | {times[1]:.0f} |", flush=True)
