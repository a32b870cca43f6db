"""Models that go wrong only on some values, and servers whose checks need neither spare time nor a quick processor."""

import numpy as np

from harness import models
from harness.forking.patches import patched_with
from harness.server import wait_until

# The tests keep every core busy, and which precision is the quickest differs between processors.
PATCH = """
from corkage.accuracy import timing
from corkage.engines.openvino import precision
from corkage.lifecycle import climb, spot_checker
from corkage.runtime.children.child import Child

async def speed_ratio(ask, before, after, requests):
    model = after._model
    return 3 if "FakeQuantize" in model._plan.operators else 2 if model.precision == "INT8" else 1.5

timing.speed_ratio, spot_checker._URGENT_PAUSE_SECONDS = speed_ratio, 0
climb.rungs_of = lambda device: precision.rungs_of(device) | dict.fromkeys(list(precision.Rung)[2:])
Child.use_only_spare_time = Child.lower_priority = lambda self: None
"""
SECRET = 777.25
WIDTH = 64


def environment(folder, more=""):
    (folder := folder / "patch").mkdir(exist_ok=True)
    return patched_with(PATCH + more, folder) | {"XDG_CACHE_HOME": str(folder.with_name("cache"))}


def with_a_convolution(path, nodes, constants, output=("FP32", None)):
    """`nodes` lead from `same`, which is x after a convolution that changes nothing, to y. So OpenVINO serves it."""
    front = [("Unsqueeze", "x second", "u"), ("Conv", "u one", "c"), ("Squeeze", "c second", "same")]
    constants = {"second": [1], "one": np.ones((1, 1, 1), "f")} | constants
    return models.save_onnx(path, front + nodes, {"x": ("FP32", [None, 2])}, {"y": output}, constants, opset=17)


def wrong_at_the_secret(path):
    """It gives its input, or for the secret its row's sum. OpenVINO takes the sum of all rows."""
    nodes = [("ReduceL1", "same", "sum", {"axes": [1]}), ("Equal", "same secret", "is"), ("Where", "is sum same", "y")]
    return with_a_convolution(path, nodes, {"secret": np.float32(SECRET)})


def normalised_dense(path, output="embedding"):
    """Like a piece of a transformer. Each token is normalised, and then multiplied by a matrix."""
    nodes = [("LayerNormalization", "x ones", "normal"), ("MatMul", "normal weights", output)]
    port, constants = (
        ("FP32", [None, 1, WIDTH]),
        {"ones": np.ones(WIDTH, "f"), "weights": models.dense_weights(0, WIDTH)},
    )
    return models.save_onnx(path, nodes, {"x": port}, {output: port}, constants)


def usual_rows(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 1, WIDTH)).astype("f")


def spot_checks(server, name, **least):
    """The tally, once these counts have been reached."""

    def tally():
        found = server.runtime(name)["spot_checks"]
        return all(found[key] >= count for key, count in least.items()) and found

    return wait_until(tally, f"spot checks with {least}")


def settled(server, name, chosen=None, seconds=60):
    def accuracy():
        found = server.runtime(name)["accuracy"]
        return found["is_settled"] and chosen in (None, found["chosen"]) and found

    return wait_until(accuracy, f"{name} to settle on {chosen or 'a precision'}", seconds)
