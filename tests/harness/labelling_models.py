"""Tiny models for the tasks that give labels, in folders as transformers leaves them."""

import io

import numpy as np
import onnx
from PIL import Image

from harness import models
from harness.text_models import LIMIT, WIDTH, TextModel, write_json

MOODS, TAGS, COLOURS = (
    ["glum", "calm", "glad"],
    ["O", "B-X", "I-X", "B-Y", "I-Y", "Z", "B-W", "I-W"],
    ["red", "green", "blue"],
)


def described(folder, architecture, labels, **more):
    config = {"architectures": [architecture], "id2label": dict(enumerate(labels)), "max_position_embeddings": LIMIT}
    write_json(folder / "config.json", config | more)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def mood_model(folder, seed=0, **config):
    model = TextModel(folder, ranks=len(MOODS), seed=seed, file="onnx/model.onnx")
    described(folder, "BertForSequenceClassification", MOODS, **config)
    return model


def tag_model(folder):
    """`run` gives its logits, which are the vectors of its tokens."""
    assert len(TAGS) == WIDTH
    model = TextModel(folder, file="onnx/model.onnx")
    file = folder / "onnx/model.onnx"
    graph = onnx.load(file)
    graph.graph.output[0].name = graph.graph.node[-1].output[0] = "logits"
    onnx.save(graph, file)
    described(folder, "BertForTokenClassification", TAGS)
    return model


def colour_model(folder, **processor):
    """Its logits are the means of an image's three colours, from -1 to 1."""
    nodes = [("GlobalAveragePool", "pixel_values", "means"), ("Flatten", "means", "logits")]
    models.save_onnx(
        folder / "onnx/model.onnx",
        nodes,
        {"pixel_values": ("FP32", [None, 3, None, None])},
        {"logits": ("FP32", [None, 3])},
    )
    described(folder, "ViTForImageClassification", COLOURS, model_type="vit")
    write_json(folder / "preprocessor_config.json", {"size": 8} | processor)
    return folder


def patch_model(folder):
    """It finds one object, of the image's colour, in the middle half of the image. Its second guess is nothing."""
    constants = {"spread": np.float32(np.eye(3, 8) * 9), "none": np.float32([0] * 7 + [99]), "zero": np.float32(0)}
    constants |= {"shape": [1, 2, 4], "box": np.full((1, 2, 4), 0.5, "f")}
    nodes = [
        ("GlobalAveragePool", "pixel_values", "means"),
        ("Flatten", "means", "flat"),
        ("MatMul", "flat spread", "wide"),
    ]
    nodes += [("Add", "wide none", "both"), ("Reshape", "both shape", "logits"), ("Mul", "logits zero", "zeros")]
    outputs = dict.fromkeys(["logits", "pred_boxes"], ("FP32", [1, 2, 4]))
    inputs = {"pixel_values": ("FP32", [1, 3, None, None])}
    models.save_onnx(
        folder / "onnx/model.onnx", [*nodes, ("Add", "zeros box", "pred_boxes")], inputs, outputs, constants
    )
    described(folder, "DetrForObjectDetection", COLOURS, model_type="detr")
    write_json(folder / "preprocessor_config.json", {"size": {"shortest_edge": 8, "longest_edge": 20}})
    return folder


def picture(colour, size=(40, 20), kind="PNG", **options):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
