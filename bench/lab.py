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
    "triton-py": ("pt", ["nvidia-pytriton", "openvino", "opencv-python-headless<4.12"]),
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


def install(name, arguments):
    """Makes an environment, unless pip has already been given these arguments for it."""
    folder, done = LAB / name, LAB / name / "installed.txt"
    if not done.exists() or done.read_text().split() != arguments:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *arguments], check=True)
        done.write_text(" ".join(arguments))
    return folder


def prepare(servers, model_names):
    MODELS.mkdir(parents=True, exist_ok=True)
    for name in model_names:
        if not (MODELS / f"{name}.onnx").exists():
            BUILDERS[name](MODELS / f"{name}.onnx")
    for name in PEERS.keys() & servers:
        install(*PEERS[name])


if __name__ == "__main__":
    prepare(sys.argv[1:], ["tiny"])
