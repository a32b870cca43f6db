"""A server with one of each kind of thing, for the commands, the console and the docs."""

import json

import cv2
import numpy as np

from harness import models
from harness.handlers import handler
from harness.server import ROOT, Server, write_config

MARKUP = '<img src=x onerror="document.title=1">[bold]\'$(id)'


def example_server(folder, with_markup=True):
    """Beside the server, it leaves `red.png` in the folder."""
    cv2.imwrite(folder / "red.png", np.full((6, 6, 3), [0, 0, 255], np.uint8))
    nodes = [("ReduceMean", "x axes", "y", {"keepdims": 0})]
    ports = {"x": ("FP32", [None, 4, 4, 3])}, {"y": ("FP32", [None, 3])}
    colour = models.save_onnx(folder / "colour/m.onnx", nodes, *ports, {"axes": [1, 2]})
    colour.with_name("labels.txt").write_text("blue\ngreen\nbright red\n")
    (folder / "broken.onnx").write_text("no model")
    digits = json.loads(
        (ROOT / "examples/digits/config.json").read_text().replace('_path": "', f'_path": "{ROOT}/examples/digits/')
    )
    config = {
        "iris": {"base_path": ROOT / "examples/iris.onnx"},
        "primes": {"base_path": ROOT / "examples/streaming"},
        "digit": digits["model_config_list"][0]["config"],
        "colour": {"base_path": colour},
        "pair": {"base_path": models.sum_and_difference(folder / "pair.onnx")},
        "text": {"base_path": models.identity(folder / "text.onnx", "BYTES", [None])},
        "wide": {"base_path": models.adder(folder / "wide.onnx", 1, "INT64", [None])},
        "lazy": {"base_path": models.adder(folder / "lazy.onnx"), "load": "on_demand"},
        "echo": {"base_path": handler(folder / "echo/h.py", "return inputs")},
    }
    if with_markup:
        ports = {MARKUP.replace(" ", ""): ("FP32", [1])}, {"y": ("FP32", [1])}
        config[MARKUP] = {"base_path": models.save_onnx(folder / "markup.onnx", [("Neg", *ports[0], "y")], *ports)}
        config["broken"] = {"base_path": "broken.onnx", "layout": MARKUP}
    return Server(
        "--config_path",
        write_config(folder / "served.json", config, pipeline_config_list=digits["pipeline_config_list"]),
    )
