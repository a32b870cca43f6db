"""Installs what the comparison needs under $CORKAGE_LAB: the other servers, and four models."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness import hub, models

LAB = Path(os.environ.get("CORKAGE_LAB", Path.home() / ".cache/corkage-lab"))
MODELS = LAB / "models"
# Each launcher's environment, and what goes into it.
PEERS = {
    "mlserver": ("mls", ["mlserver", "openvino", "uvloop<0.22", "httptools"]),
    "kserve": ("ks", ["kserve", "openvino"]),
    "triton-py": ("pt", ["nvidia-pytriton", "openvino"]),
}


def multilayer_perceptron(path):
    random, widths = np.random.default_rng(0), [256, 1024, 1024, 1024, 16]
    nodes, weights = [], {}
    for layer, shape in enumerate(pairwise(widths)):
        weights[f"w{layer}"] = np.float32(random.standard_normal(shape) / shape[0] ** 0.5)
        nodes += [
            ("MatMul", f"{f'r{layer - 1}' if layer else 'x'} w{layer}", f"m{layer}"),
            ("Relu", f"m{layer}", f"r{layer}"),
        ]
    nodes[-2:] = [(*nodes[-2][:2], "y")]
    models.save_onnx(path, nodes, {"x": ("FP32", [None, 256])}, {"y": ("FP32", [None, 16])}, weights)


BUILDERS = {
    "tiny": lambda path: models.adder(path, shape=[None, 10]),
    "mlp": multilayer_perceptron,
    "minilm": lambda path: shutil.copyfile(hub.download(hub.MINILM, "onnx/model.onnx"), path),
    "resnet50": hub.resnet50,
}


def prepare(servers, model_names):
    MODELS.mkdir(parents=True, exist_ok=True)
    for name in model_names:
        if not (MODELS / f"{name}.onnx").exists():
            BUILDERS[name](MODELS / f"{name}.onnx")
    for folder, packages in (PEERS[name] for name in servers if name in PEERS):
        if not list((LAB / folder).glob(f"lib/*/site-packages/{packages[0].replace('-', '_')}-*")):
            subprocess.run([sys.executable, "-m", "venv", LAB / folder], check=True)
            subprocess.run([LAB / folder / "bin/pip", "install", "--quiet", *packages], check=True)


if __name__ == "__main__":
    prepare(sys.argv[1:], ["tiny"])
