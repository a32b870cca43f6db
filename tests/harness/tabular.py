"""Models that take tables, and a server with them."""

from pathlib import Path

import cv2
import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from harness import models
from harness.handlers import handler
from harness.server import ROOT, Server, write_config

COLOURS = {"blue": (255, 0, 0), "green": (0, 255, 0), "red: bright": (0, 0, 255)}
FLOWERS = [[5.1, 3.5, 1.4, 0.2], [6.9, 3.1, 5.8, 2.3], [5.5, 2.4, 3.8, 1.1]]
SPECIES = ["setosa", "virginica", "versicolor"]
_PICKY = """
x = np.asarray(inputs[0])
if len(x) > 3: raise InvalidRequest("too many rows")
if (x == 13).any(): raise InvalidRequest("13 is unlucky")
return {"y": x}
"""


def png(colour):
    return cv2.imencode(".png", np.full((6, 6, 3), COLOURS[colour], np.uint8))[1].tobytes()


def saved(text, name="rows.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def orders(path):
    """It gives `total`, which is price times count, and the note as `echo`."""
    nodes = [("Cast", "count", "n", {"to": models.onnx_type("FP64")}), ("Mul", "unit_price n", "total")]
    nodes += [("Identity", "note", "echo"), ("Identity", "count", "same_count")]
    inputs = {"note": ("BYTES", [None]), "unit_price": ("FP64", [None, 1]), "count": ("INT64", [None, 1])}
    outputs = {"echo": ("BYTES", [None]), "total": ("FP64", [None, 1]), "same_count": ("INT64", [None, 1])}
    return models.save_onnx(path, nodes, inputs, outputs)


def tabular_server(folder, *flags):
    ports = {"x": ("FP32", [None, 4, 4, 3])}, {"y": ("FP32", [None, 3])}
    colour = models.save_onnx(
        folder / "colour/m.onnx", [("ReduceMean", "x axes", "y", {"keepdims": 0})], *ports, {"axes": [1, 2]}
    )
    colour.with_name("labels.txt").write_text("\n".join(COLOURS))
    mislabelled = models.adder(folder / "mislabelled/m.onnx")
    mislabelled.with_name("labels.txt").write_text("one\ntwo\nthree")
    x = np.float32([[0], [1], [2], [3]])
    onnx.save(to_onnx(LogisticRegression().fit(x, [7, 7, 9, 9]), x, options={"zipmap": False}), folder / "binary.onnx")
    for version in (1, 2):
        models.adder(folder / f"split/{version}/model.onnx", version, shape=[None, 1])
    nan_safe = [("IsNaN", "x", "empty"), ("Where", "empty zero x", "y")]
    vector = {"x": ("FP32", [None])}, {"y": ("FP32", [None])}
    paths = {
        "iris": ROOT / "examples/iris.onnx",
        "orders": orders(folder / "orders.onnx"),
        "colour": colour,
        "mislabelled": mislabelled,
        "binary": folder / "binary.onnx",
        "add": models.adder(folder / "add.onnx", shape=[None, 2]),
        "threes": models.adder(folder / "threes.onnx", shape=[3, 2]),
        "pair": models.sum_and_difference(folder / "pair.onnx"),
        "text": models.identity(folder / "text.onnx", "BYTES", [None]),
        "nan_safe": models.save_onnx(folder / "nan_safe.onnx", nan_safe, *vector, {"zero": np.float32(0)}),
        "echo": handler(folder / "echo/h.py", "return inputs"),
        "file": handler(folder / "file/h.py", "return {'file': np.asarray(inputs[0])}"),
        "half": models.identity(folder / "half.onnx", "FP16", [None]),
        "picky": handler(folder / "picky/h.py", _PICKY, "declared_inputs = {'x': ('INT64', [-1])}"),
    }
    config = {name: {"base_path": path} for name, path in paths.items()}
    config["split"] = {"base_path": "split", "routing": {"weights": {"1": 50, "2": 50}}}
    return Server("--config_path", write_config(folder / "config.json", config), *flags)
