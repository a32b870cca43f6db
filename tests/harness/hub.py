"""Pretrained models from the Hugging Face hub. A test that needs one is skipped where the hub is out of reach."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from harness import models

MINILM = "Xenova/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
DETR = "facebook/detr-resnet-50"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
VIT = "google/vit-base-patch16-224"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


def download(repository, name):
    try:
        return Path(hf_hub_download(repository, name, etag_timeout=10))
    except Exception as error:
        pytest.skip(f"needs {repository} from the Hugging Face hub ({type(error).__name__})")


def converters_python():
    """The interpreter of optimum-cli's environment, which has transformers."""
    download(SMOLLM, "config.json")
    if not (converter := shutil.which("optimum-cli")):
        pytest.skip("needs optimum-cli on the PATH")
    return Path(converter).resolve().with_name("python")


def labels(repository):
    return json.loads(download(repository, "config.json").read_text())["id2label"]


class Network:
    """Writes a model as ONNX from its published weights, which spares the tests PyTorch."""

    def __init__(self, repository):
        self.weights, self.nodes, self.constants = load_file(download(repository, "model.safetensors")), [], {}

    def __call__(self, operator, *inputs, output=None, **attributes):
        """An input is the name of a tensor or of a weight, or else a constant."""
        names = [each if isinstance(each, str) else f"c{len(self.nodes)}_{place}" for place, each in enumerate(inputs)]
        for name, given in zip(names, inputs, strict=True):
            if name is not given or name in self.weights:
                self.constants[name] = self.weights.get(name, given)
        self.nodes.append((operator, " ".join(names), output or f"t{len(self.nodes)}", attributes))
        return self.nodes[-1][2]

    def convolve(self, x, convolution, normalization, stride=1):
        margin = self.weights[f"{convolution}.weight"].shape[-1] // 2
        x = self("Conv", x, f"{convolution}.weight", strides=[stride] * 2, pads=[margin] * 4)
        statistics = [f"{normalization}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return self("BatchNormalization", x, *statistics)

    def resnet50_features(self, x, stem, block):
        """`stem` names a convolution and its normalization. `block` names those of a block's steps, 3 the shortcut."""
        x = self("Relu", self.convolve(x, *stem, 2))
        x = self("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate([3, 4, 6, 3]):
            for index in range(depth):
                first, second, third, shortcut = (block(stage, index, step) for step in range(4))
                stride = 2 if stage and not index else 1
                y = self("Relu", self.convolve(self("Relu", self.convolve(x, *first)), *second, stride))
                x = self(
                    "Relu", self("Add", self.convolve(y, *third), x if index else self.convolve(x, *shortcut, stride))
                )
        return x

    def linear(self, x, name, output=None):
        return self("Add", self("MatMul", x, self.weights[f"{name}.weight"].T), f"{name}.bias", output=output)

    def normalise(self, x, name):
        return self("LayerNormalization", x, f"{name}.weight", f"{name}.bias")

    def save(self, path, inputs, outputs):
        return models.save_onnx(path, self.nodes, inputs, outputs, self.constants)


def resnet50(path):
    def layer(name):
        return f"resnet.{name}.convolution", f"resnet.{name}.normalization"

    def block(stage, index, step):
        return layer(f"encoder.stages.{stage}.layers.{index}.{f'layer.{step}' if step < 3 else 'shortcut'}")

    net = Network(RESNET)
    pooled = net("Flatten", net("GlobalAveragePool", net.resnet50_features("image", layer("embedder.embedder"), block)))
    net("Gemm", pooled, "classifier.1.weight", "classifier.1.bias", transB=1, output="logits")
    return net.save(path, {"image": ("FP32", [None, 3, 224, 224])}, {"logits": ("FP32", [None, 1000])})


def detr(path):
    """As in its usual export, height and width are free, and the positions come from the shape of the input."""
    net, backbone = Network(DETR), "model.backbone.conv_encoder.model"

    def block(stage, index, step):
        names = (f"conv{step + 1}", f"bn{step + 1}") if step < 3 else ("downsample.0", "downsample.1")
        return [f"{backbone}.layer{stage + 1}.{index}.{name}" for name in names]

    def attend(x, name, queries, keys, values):
        def heads(source, part, order):
            projected = net("Reshape", net.linear(source, f"{name}.{part}_proj"), [0, 0, 8, 32])
            return net("Transpose", projected, perm=order)

        scores = net("MatMul", heads(queries, "q", [0, 2, 1, 3]), heads(keys, "k", [0, 2, 3, 1]))
        mixed = net(
            "MatMul", net("Softmax", net("Mul", scores, np.float32(32**-0.5))), heads(values, "v", [0, 2, 1, 3])
        )
        joined = net("Reshape", net("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 256])
        return net.normalise(net("Add", x, net.linear(joined, f"{name}.out_proj")), f"{name}_layer_norm")

    def feed_forward(x, name):
        y = net.linear(net("Relu", net.linear(x, f"{name}.fc1")), f"{name}.fc2")
        return net.normalise(net("Add", x, y), f"{name}.final_layer_norm")

    def positions_along(ones, axis):
        counted = net("CumSum", ones, np.int64(axis))
        shares = net("Div", counted, net("Add", net("ReduceMax", counted, [axis]), np.float32(1e-6)))
        rates, phases = 2 * np.pi / 10000 ** (np.arange(128) // 2 / 64), np.arange(128) % 2 * np.pi / 2
        return net("Sin", net("Add", net("Mul", shares, np.float32(rates)), np.float32(phases)))

    features = net.resnet50_features("image", (f"{backbone}.conv1", f"{backbone}.bn1"), block)
    features = net("Conv", features, "model.input_projection.weight", "model.input_projection.bias")
    mask = net("Expand", np.ones((1, 1, 1, 1), "f"), net("Concat", [1, 1], net("Shape", "image", start=2), axis=0))
    ones = net(
        "Transpose",
        net("MaxPool", mask, kernel_shape=[32, 32], strides=[32, 32], pads=[0, 0, 31, 31]),
        perm=[0, 2, 3, 1],
    )
    places = net("Reshape", net("Concat", positions_along(ones, 1), positions_along(ones, 2), axis=3), [1, -1, 256])
    seen = net("Transpose", net("Reshape", features, [0, 256, -1]), perm=[0, 2, 1])
    for name in (f"model.encoder.layers.{index}" for index in range(6)):
        placed = net("Add", seen, places)
        seen = feed_forward(attend(seen, f"{name}.self_attn", placed, placed, seen), name)
    x, queries = net("Identity", np.zeros((1, 100, 256), "f")), "model.query_position_embeddings.weight"
    for name in (f"model.decoder.layers.{index}" for index in range(6)):
        placed = net("Add", x, queries)
        x = attend(x, f"{name}.self_attn", placed, placed, x)
        x = attend(x, f"{name}.encoder_attn", net("Add", x, queries), net("Add", seen, places), seen)
        x = feed_forward(x, name)
    x = net.normalise(x, "model.decoder.layernorm")
    net.linear(x, "class_labels_classifier", "logits")
    for index in (0, 1):
        x = net("Relu", net.linear(x, f"bbox_predictor.layers.{index}"))
    net("Sigmoid", net.linear(x, "bbox_predictor.layers.2"), output="boxes")
    outputs = {"logits": ("FP32", [1, 100, 92]), "boxes": ("FP32", [1, 100, 4])}
    return net.save(path, {"image": ("FP32", [1, 3, None, None])}, outputs)
