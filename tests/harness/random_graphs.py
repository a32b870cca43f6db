"""Small random ONNX graphs behind a convolution, and requests for them. A seed decides all."""

import numpy as np

from harness import models
from harness.calls import DTYPES

OPSETS = (11, 12, 13, 14, 17, 18, 19)
INTEGERS = ("UINT8", "INT8", "INT16", "INT32", "INT32", "INT64", "INT64")
CHANNELS = 2
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")


class RandomGraph:
    """Each step takes and gives a tensor of rank 3. ONNX Runtime may refuse the result, since sizes are not tracked."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset, self.nodes, self.constants = self.pick(OPSETS), [], {}
        self.inputs = {"x": ("FP32", [None, CHANNELS, None])}
        width = self.pick([1, 1, 3])
        floats = [self.node("Conv", "x", self.weights(CHANNELS, CHANNELS, width), pads=[width // 2] * 2)]
        steps = [self.unary, self.arithmetic, self.arithmetic, self.reduction, self.pool, self.slice, self.softmax]
        for _ in range(self.pick([1, 2, 3, 4])):
            floats.append(self.pick([*steps, self.recurrent, self.rearrange])(floats[-1], self.pick(floats)))
        self.outputs = {floats[-1]: ("FP32", None)}
        if self.random.random() < 0.4:
            self.add_integers()

    def save(self, path):
        return models.save_onnx(path, self.nodes, self.inputs, self.outputs, self.constants, opset=self.opset)

    def requests(self):
        """A large one comes first, so that it leaves values behind for the others to find."""
        for rows, length in ((3, 9), (1, 1), (2, 0), (0, 3), (1, 2), (2, 5), (1, 4), (1, 37)):
            inputs = {"x": np.float32(self.random.normal(0, self.pick([1, 1, 8]), (rows, CHANNELS, length)))}
            if "k" in self.inputs:
                limits = np.iinfo(dtype := DTYPES[self.inputs["k"][0]])
                high = min(self.pick([10, 10, 300, 2**26, 2**31 - 1, 2**40]), limits.max)
                inputs["k"] = self.random.integers(max(-high, limits.min), high, (rows, 1, length), dtype)
            yield inputs

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def node(self, operator, *inputs, **attributes):
        self.nodes.append((operator, " ".join(inputs), f"t{len(self.nodes)}", attributes))
        return self.nodes[-1][2]

    def constant(self, values, dtype=np.int64):
        self.constants[name := f"c{len(self.constants)}"] = np.array(values, dtype)
        return name

    def weights(self, *shape):
        return self.constant(self.random.normal(0, 0.7, shape), "f")

    def with_axes(self, operator, x, axes, *, as_input_from):
        if self.opset >= as_input_from:
            return self.node(operator, x, self.constant(axes))
        return self.node(operator, x, axes=axes)

    def unary(self, x, _):
        return self.node(
            self.pick(["Relu", "Abs", "Neg", "Sigmoid", "Tanh", "Sqrt", "Elu", "Softsign", "LeakyRelu"]), x
        )

    def arithmetic(self, x, other):
        operator = self.pick(["Add", "Sub", "Mul", "Div", "Max", "Min"])
        if operator == "Div":
            return self.node("Div", x, self.node("Add", self.node("Abs", other), self.constant(0.5, "f")))
        return self.node(operator, x, other if other != x else self.weights(1))

    def reduction(self, x, _, kinds=REDUCTIONS):
        kind, axes = self.pick(kinds), self.pick([[0], [1], [2], [-1], [1, 2]])
        return self.with_axes(f"Reduce{kind}", x, axes, as_input_from=13 if kind == "Sum" else 18)

    def pool(self, x, _):
        kind, size = self.pick(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"]), self.pick([1, 2, 3])
        if kind.startswith("Global"):
            return self.node(kind, x)
        options = {"strides": [self.pick([1, 2, 3])], "ceil_mode": self.pick([0, 1])}
        options |= {"count_include_pad": self.pick([0, 1])} if kind == "AveragePool" else {}
        return self.node(kind, x, kernel_shape=[size], pads=[self.pick([0, size // 2]) for _ in "ab"], **options)

    def slice(self, x, _):
        bounds = self.pick([(1, 99, 1), (0, -1, 1), (0, 2, 1), (-2, 99, 1), (0, 99, 2), (-1, -99, -1), (2, 4, 1)])
        start, stop, step = ([each] for each in bounds)
        return self.node("Slice", x, *map(self.constant, (start, stop, [self.pick([0, 2, 2])], step)))

    def softmax(self, x, _):
        return self.node(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.pick([0, 1, 2, -1]))

    def rearrange(self, x, other):
        match self.pick(["Concat", "Pad", "CumSum", "MatMul", "attention"]):
            case "attention":
                scores = self.node("MatMul", self.node("Transpose", x, perm=[0, 2, 1]), other)
                return self.node("MatMul", x, self.node("Softmax", scores, axis=2))
            case "Concat":
                return self.node("Concat", x, other, axis=2)
            case "Pad":
                return self.node("Pad", x, self.constant([0, 0, 1, 0, 0, 2]))
            case "CumSum":
                return self.node("CumSum", x, self.constant(2), exclusive=self.pick([0, 1]), reverse=self.pick([0, 1]))
        return self.node("MatMul", x, self.node("Transpose", other, perm=[0, 2, 1]))

    def recurrent(self, x, _):
        kind, gates = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction, count = self.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        options = {"linear_before_reset": self.pick([0, 1])} if kind == "GRU" else {}
        size = gates * CHANNELS
        weights = [
            self.weights(count, size, CHANNELS),
            self.weights(count, size, CHANNELS),
            self.weights(count, 2 * size),
        ]
        steps = self.node("Transpose", x, perm=[2, 0, 1])
        states = self.node(kind, steps, *weights, hidden_size=CHANNELS, direction=direction, **options)
        joined = self.with_axes(
            "Squeeze", self.with_axes("ReduceSum", states, [1], as_input_from=13), [1], as_input_from=13
        )
        return self.node("Transpose", joined, perm=[1, 2, 0])

    def add_integers(self):
        datatype = self.pick(INTEGERS)
        self.inputs["k"], k = (datatype, [None, 1, None]), "k"
        for _ in range(self.pick([1, 2, 3])):
            number = self.constant(self.pick([2, 3, 7, 100]), DTYPES[datatype])
            match operator := self.pick(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Abs", "square", "reduce", "slice"]):
                case "Abs":
                    k = self.node("Abs", k)
                case "square":
                    k = self.node("Mul", k, k)
                case "reduce":
                    k = self.reduction(k, k, ("Sum", "Max", "Min"))
                case "slice":
                    k = self.slice(k, k)
                case _:
                    k = self.node(operator, k, number)
        # A model with an INT64 output would never reach OpenVINO.
        given = self.pick(["INT32", "FP32"]) if datatype == "INT64" else datatype
        self.outputs[self.node("Cast", k, to=models.onnx_type(given))] = given, None
