"""An integer division by zero ends the process, and so does one of the lowest integer by -1."""

from collections.abc import Iterator

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.graph import Alarm, OperationGraph, constant_of, describe, disarm


def divisor_alarms(graph: OperationGraph) -> Iterator[Alarm]:
    """Also changes the graph, so that each such division is by 1 instead."""
    for operation in graph.operations:
        _, kind, inputs, outputs = operation
        if kind == "Range":
            # A range divides its length by its step.
            position = 2
        elif kind in ("Divide", "Mod", "FloorMod") and outputs[0].get_element_type().is_integral():
            position = 1
        else:
            continue
        given, may_be_lowest = constant_of(inputs[position]), kind != "Range" and inputs[0] in graph.from_request
        has_bad_constant = given is not None and np.isin(given, (0, -1) if may_be_lowest else 0).any()
        if not (has_bad_constant or graph.varies(inputs[position])):
            continue
        divisors = ops.convert(inputs[position], np.float32)
        test = ops.equal(divisors, np.float32(0))
        if may_be_lowest:
            is_lowest = ops.less_equal(ops.convert(inputs[0], np.float32), np.float32(-(2**31)))
            test = ops.logical_or(test, ops.logical_and(is_lowest, ops.equal(divisors, np.float32(-1))))
        disarm(operation, position, test.output(0), 1)
        cause = "has a step of zero" if kind == "Range" else "divides an integer by zero, or the lowest by -1"
        yield Alarm(test.output(0), f"{describe(operation)} {cause}", is_drawback=False)
