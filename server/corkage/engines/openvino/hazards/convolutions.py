"""The CPU plugin reads foreign memory if a convolution strides across one channel, and gives a single column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import Alarm, OperationGraph, describe


def may_convolve_wrongly(convolution: Any) -> bool:
    kernel, result = convolution.get_input_partial_shape(1), convolution.get_output_partial_shape(0)
    if kernel.rank.is_dynamic or result.rank.is_dynamic or len(kernel) < 4:
        return False
    is_single = all(size.min_length <= 1 for size in (kernel[1], result[len(result) - 1]))
    return is_single and convolution.get_attributes()["strides"][-1] > 1


def has_open_sizes(convolution: Any) -> bool:
    return any(size.is_dynamic for size in list(convolution.get_output_partial_shape(0))[2:])


def convolution_alarms(graph: OperationGraph) -> Iterator[Alarm]:
    """With fixed sizes, `corrections` has replaced such a convolution."""
    for operation in graph.operations:
        if operation.kind == "Convolution" and may_convolve_wrongly(operation.node) and has_open_sizes(operation.node):
            columns = ops.gather(ops.shape_of(operation.outputs[0]), [-1], np.int64(0))
            cause = f"{describe(operation)} gets an input so narrow that it gives one column"
            yield Alarm(ops.equal(columns, np.int64(1)).output(0), cause, is_drawback=False)
