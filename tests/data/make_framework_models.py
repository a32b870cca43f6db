"""Writes the TensorFlow, TFLite and Paddle files in this folder. Each computes `y = x @ WEIGHTS + 1`.

They are committed so that the tests need neither framework. To remake them:

    pip install tensorflow-cpu paddlepaddle==2.6.2 setuptools
    for part in tensorflow signatures paddle; do python make_framework_models.py $part; done
"""

import sys
import traceback
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)


def tensorflow():
    import tensorflow as tf

    class Linear(tf.Module):
        def __init__(self):
            self.weights = tf.Variable(WEIGHTS)

        @tf.function(input_signature=[tf.TensorSpec([None, 4], tf.float32, name="x")])
        def __call__(self, x):
            return {"y": x @ self.weights + 1}

    model = Linear()
    tf.saved_model.save(model, str(HERE / "saved_model"), signatures=model.__call__)
    (HERE / "linear.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(HERE / "saved_model")).convert())
    with tf.Graph().as_default() as graph:
        tf.add(tf.compat.v1.placeholder(tf.float32, [None, 4], name="x") @ WEIGHTS, 1, name="y")
    (HERE / "linear.pb").write_bytes(graph.as_graph_def().SerializeToString())


def signatures():
    """Models in which the signatures matter. `shifted` and `added` give 100 more than `serving_default`."""
    import tensorflow as tf

    row = [tf.TensorSpec([None, 4], tf.float32, name="x")]
    module = tf.Module()
    module.plain = tf.function(lambda x: {"y": x @ WEIGHTS + 1}, input_signature=row)
    module.shifted = tf.function(lambda x: {"y": x @ WEIGHTS + 101}, input_signature=row)
    both = {"added": module.shifted, "serving_default": module.plain, "shifted": module.shifted}
    tf.saved_model.save(module, str(HERE / "signatures"), signatures=both)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(HERE / "signatures"), signature_keys=list(both))
    (HERE / "signatures.tflite").write_bytes(converter.convert())

    old = tf.compat.v1
    with tf.Graph().as_default(), old.Session() as session:
        x = old.placeholder_with_default(np.zeros((1, 4), "f"), [None, 4], name="x")
        offset = old.placeholder_with_default(1.0, [], name="offset")
        y = x @ old.Variable(WEIGHTS) + offset
        session.run(old.global_variables_initializer())
        old.saved_model.simple_save(session, str(HERE / "defaults"), {"x": x, "offset": offset}, {"y": y})


def paddle():
    import paddle

    # Each operation would otherwise record the paths of the Python stack that made it.
    traceback.extract_stack = list
    paddle.enable_static()
    x = paddle.static.data("x", [-1, 4], "float32")
    initializer = paddle.nn.initializer.Assign(WEIGHTS)
    y = paddle.matmul(x, paddle.static.create_parameter([4, 3], "float32", default_initializer=initializer)) + 1
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(str(HERE / "linear"), [x], [y], executor)


if __name__ == "__main__":
    {"tensorflow": tensorflow, "signatures": signatures, "paddle": paddle}[sys.argv[1]]()
