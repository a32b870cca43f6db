"""A pool that rounds its size up may get a last window past the data. ONNX drops it, while OpenVINO keeps it."""

from collections.abc import Iterator

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import Alarm, OperationGraph, describe


def pool_alarms(graph: OperationGraph) -> Iterator[Alarm]:
    """Yields alarms for open sizes only, because verification can try just a few of their values."""
    for operation in graph.operations:
        node, kind, inputs, outputs = operation
        if kind not in ("MaxPool", "AvgPool") or (attributes := node.get_attributes())["rounding_type"] != "ceil":
            continue
        shape, dilations = inputs[0].get_partial_shape(), attributes.get("dilations") or [1] * len(attributes["kernel"])
        sides = (attributes[key] for key in ("kernel", "strides", "pads_begin", "pads_end"))
        for axis, (dilation, kernel, stride, before, after) in enumerate(zip(dilations, *sides, strict=False), 2):
            if after + stride > dilation * (kernel - 1) + 1 and (shape.rank.is_dynamic or shape[axis].is_dynamic):
                given, windows = (
                    ops.gather(ops.shape_of(each), [axis], np.int64(0)) for each in (inputs[0], outputs[0])
                )
                last_start = ops.subtract(ops.multiply(windows, np.int64(stride)), np.int64(stride + before))
                cause = f"{describe(operation)} has a window that starts past the end of its input"
                yield Alarm(ops.greater_equal(last_start, given).output(0), cause)
