"""Writes small Keras models as SavedModel, frozen graph and TFLite, with requests and the framework's answers.

This is a program for a Python that has TensorFlow: `keras_models.py FOLDER NAME...`. A name is a number, which seeds a
random chain of steps, or the name of one step, which then follows a convolution. `all` stands for every step.
"""

import sys
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras_layers import BIAS, STEPS
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

SIZE = (7, 8, 3)


def as_images(x):
    """Adds no operation to what is images already, since many faults need two steps to touch."""
    x = tf.cast(x, tf.float32)
    while len(x.shape) != 4:
        x = tf.expand_dims(x, -1) if len(x.shape) < 4 else tf.reduce_sum(x, -1)
    return x


def write(folder, seed, names):
    """Raises whatever TensorFlow does if the steps do not fit together."""
    keras.utils.set_random_seed(seed)
    random, module = np.random.default_rng(seed), tf.Module()
    steps = [keras.layers.Conv2D(4, 1, **BIAS), *(STEPS[name]() for name in names)]
    rows = None if seed % 2 else 2

    def forward(x):
        for step in steps:
            x = step(as_images(x))
        return {"y": x}

    requests = [scale * random.standard_normal((2, *SIZE)).astype("f") for scale in (1, 1, 3)]
    forward(tf.constant(requests[0]))
    serve = tf.function(forward, autograph=False).get_concrete_function(tf.TensorSpec((rows, *SIZE), name="x"))
    module.weights = list(serve.variables)
    tf.saved_model.save(module, folder / "saved_model", serve)
    save_answers(folder / "saved_model.npz", requests, lambda x: serve(tf.constant(x))["y"].numpy())
    frozen = convert_variables_to_constants_v2(serve).graph.as_graph_def()
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    (folder / "steps.txt").write_text(" > ".join(names))

    # TFLite lacks some of the operations.
    with suppress(Exception):
        content = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved_model")).convert()

        def lite(x):
            return tf.lite.Interpreter(model_content=content).get_signature_runner()(x=x)["y"]

        save_answers(folder / "tflite.npz", requests, lite)
        (folder / "tflite.tflite").write_bytes(content)


def save_answers(path, requests, answer):
    """Leaves out a request whose answer jumps when it barely changes, since no answer to it is the right one."""
    kept = {}
    for index, x in enumerate(requests):
        y = answer(x)
        nudged = [answer(x * np.float32(1 + share) + np.float32(share)) for share in (-1e-6, 1e-6)]
        scale = np.abs(y[np.isfinite(y)].astype(float)).max(initial=1e-2)
        if all(each.shape == y.shape and np.allclose(each, y, 0, 1e-4 * scale, equal_nan=True) for each in nudged):
            kept |= {f"x{index}": x, f"y{index}": y}
    np.savez(path, **kept)


def main(folder, *names):
    for index, name in enumerate(STEPS if names == ("all",) else names):
        if not name.isdigit():
            write(Path(folder, str(index)), index, [name])
            continue
        random = np.random.default_rng(int(name))
        while True:
            with suppress(Exception):
                write(Path(folder, name), int(name), random.choice(list(STEPS), random.integers(2, 5)).tolist())
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
