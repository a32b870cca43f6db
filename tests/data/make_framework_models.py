"""Writes the TensorFlow, TFLite and Paddle files in this folder. Each computes `y = x @ WEIGHTS + 1`.

They are committed so that the tests need neither framework. To remake them:

    pip install tensorflow-cpu paddlepaddle==2.6.2 setuptools
    python make_framework_models.py tensorflow && python make_framework_models.py paddle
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
    {"tensorflow": tensorflow, "paddle": paddle}[sys.argv[1]]()
