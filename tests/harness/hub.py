"""Pretrained models from the Hugging Face hub. A test that needs one is skipped where the hub is out of reach."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from harness import models

MINILM = "Xenova/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"


def download(repository, name):
    try:
        return Path(hf_hub_download(repository, name, etag_timeout=10))
    except Exception as error:
        pytest.skip(f"needs {repository} from the Hugging Face hub ({type(error).__name__})")


def resnet_labels():
    return json.loads(download(RESNET, "config.json").read_text())["id2label"]


def resnet50(path):
    """Writes ResNet-50 as ONNX from its published weights, which spares the tests PyTorch."""
    weights = load_file(download(RESNET, "model.safetensors"))
    nodes, constants = [], {}

    def node(operator, *inputs, **attributes):
        constants.update({name: weights[name] for name in inputs if name in weights})
        nodes.append((operator, " ".join(inputs), f"t{len(nodes)}", attributes))
        return nodes[-1][2]

    def convolve(x, name, stride=1):
        margin = weights[f"{name}.convolution.weight"].shape[-1] // 2
        x = node("Conv", x, f"{name}.convolution.weight", strides=[stride] * 2, pads=[margin] * 4)
        statistics = [f"{name}.normalization.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return node("BatchNormalization", x, *statistics)

    x = node("Relu", convolve("image", "resnet.embedder.embedder", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate([3, 4, 6, 3]):
        for index in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            y = node("Relu", convolve(x, f"{block}.layer.0"))
            y = convolve(node("Relu", convolve(y, f"{block}.layer.1", stride)), f"{block}.layer.2")
            x = node("Relu", node("Add", y, x if index else convolve(x, f"{block}.shortcut", stride)))
    node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "classifier.1.weight", "classifier.1.bias", transB=1)
    nodes[-1] = (*nodes[-1][:2], "logits", nodes[-1][3])
    inputs, outputs = {"image": ("FP32", [None, 3, 224, 224])}, {"logits": ("FP32", [None, 1000])}
    return models.save_onnx(path, nodes, inputs, outputs, {name: np.float32(x) for name, x in constants.items()})
