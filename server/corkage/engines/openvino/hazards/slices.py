"""A slice that drops an axis, as in `x[k]`, answers an index outside that axis with the nearest row."""

from collections.abc import Iterator

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import Alarm, OperationGraph, constant_of, describe
from corkage.engines.slices import dropped_axes


def slice_alarms(graph: OperationGraph) -> Iterator[Alarm]:
    for operation in (each for each in graph.operations if each.kind == "StridedSlice"):
        (data, starts, *_), masks = operation.inputs, operation.node.get_attributes()
        shape, given = data.get_partial_shape(), constant_of(starts)
        if not any(masks["shrink_axis_mask"]) or starts.get_partial_shape().is_dynamic:
            continue
        marked = [np.flatnonzero(masks[f"{kind}_mask"]).tolist() for kind in ("shrink_axis", "new_axis", "ellipsis")]
        for place, axis in dropped_axes(starts.get_shape()[0], *marked):
            # An empty tensor has an alarm of its own.
            least = max(1, shape[axis % len(shape)].min_length) if shape.rank.is_static else 1
            if given is None or not -least <= given.flat[place] < least:
                index = ops.convert(ops.gather(starts, [place], np.int64(0)), np.int32)
                size = ops.gather(ops.shape_of(data, "i32"), [axis], np.int64(0))
                test = ops.logical_or(ops.greater_equal(index, size), ops.less(index, ops.negative(size)))
                yield Alarm(test.output(0), f"{describe(operation)} gets an index that is out of bounds", False)
