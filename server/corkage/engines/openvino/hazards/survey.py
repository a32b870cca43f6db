"""Gathers a model's hazards, and adds their alarms to its graph as one hidden output."""

from typing import Any, NamedTuple

import numpy as np
from openvino import opset15 as ops

from corkage.engines.openvino.hazards.convolutions import convolution_alarms
from corkage.engines.openvino.hazards.divisors import divisor_alarms
from corkage.engines.openvino.hazards.doubles import refuse_fp64
from corkage.engines.openvino.hazards.empty_tensors import (
    RUN_WHEN_EMPTY,
    empty_tensor_alarms,
    tensors_that_may_be_empty,
)
from corkage.engines.openvino.hazards.graph import (
    CONTROL_FLOW,
    Alarm,
    Operation,
    OperationGraph,
    Value,
    bodies_of,
    describe,
)
from corkage.engines.openvino.hazards.indices import find_index_hazards
from corkage.engines.openvino.hazards.integers import integer_alarms
from corkage.engines.openvino.hazards.not_a_number import find_nan_hazards
from corkage.engines.openvino.hazards.pools import pool_alarms
from corkage.engines.openvino.hazards.signs import Signs
from corkage.engines.openvino.hazards.slices import slice_alarms
from corkage.engines.value_guards import CUT_TO_32_BITS, USE_ONNX_RUNTIME, Guard, fits_32_bits
from corkage.tensors.ports import Ports


class Hazards(NamedTuple):
    """What a slot must check so that OpenVINO does not give a wrong answer on one model."""

    # The guards run before each inference.
    guards: list[Guard]
    # These are the causes, one for each element of the hidden output. Without alarms there is no such output.
    alarms: list[str]
    # This maps each input that must not be empty to the outputs that are computed from it.
    stale_after_empty: dict[int, list[int]]
    # This maps each input that indexes a table to the table's row count.
    table_rows: dict[int, int]
    # If ONNX Runtime would answer requests that must be refused here, this says what OpenVINO gets wrong.
    drawback: str | None


def with_alarms(original: Any, inputs: Ports) -> tuple[Any, Hazards]:
    """Returns the model to compile and its hazards. The model is the original unless it needs an alarm.

    Raises Declined for a model that OpenVINO would get wrong on any input.
    """
    graph = OperationGraph(original.clone())
    refuse_fp64(graph)
    # The slot checks these inputs for emptiness, which spares a model such as ResNet-50 an alarm on every operation.
    filled = [port.index for port in inputs if not RUN_WHEN_EMPTY.issuperset(port.consumers)]
    stale_after_empty = {index: graph.outputs_that_need(index) for index in filled}
    empty = tensors_that_may_be_empty(graph, [graph.inputs[index] for index in filled])
    nan, indices = find_nan_hazards(graph, Signs(empty)), find_index_hazards(graph, can_guard=True)
    alarms = [*_common_alarms(graph, empty), *nan.alarms, *indices.alarms]

    guards = [fits_32_bits(port.index) for port in inputs if port.datatype in CUT_TO_32_BITS]
    drawback = "OpenVINO would turn NaN in an input into a number" if nan.has_meaning else None
    if first := next((alarm for alarm in alarms if alarm.is_drawback), None):
        drawback = f"OpenVINO would go wrong when {first.cause}"
    if alarms:
        graph.model.add_results([ops.result(ops.concat([_any([alarm.test]) for alarm in alarms], 0))])
    causes = [f"{alarm.cause}. {USE_ONNX_RUNTIME}" if alarm.is_drawback else alarm.cause for alarm in alarms]
    hazards = Hazards([*guards, *indices.guards, *nan.guards], causes, stale_after_empty, indices.table_rows, drawback)
    return graph.model if alarms else original, hazards


def _common_alarms(graph: OperationGraph, empty: set[Value]) -> list[Alarm]:
    nested = [_nested_alarm(each) for each in graph.operations if each.kind in CONTROL_FLOW]
    own = [*divisor_alarms(graph), *empty_tensor_alarms(graph, empty), *integer_alarms(graph), *pool_alarms(graph)]
    return [*own, *convolution_alarms(graph), *slice_alarms(graph), *filter(None, nested)]


def _nested_alarm(operation: Operation) -> Alarm | None:
    """Combines the alarms in the branches of an If, or the body of a loop, into one new output of that operation."""
    node, bodies = operation.node, bodies_of(operation.node)
    alarms = [_alarms_in_body(OperationGraph(body)) for body in bodies]
    if not any(alarms):
        return None
    results = [ops.result(ops.convert(_any([alarm.test for alarm in own]), np.int32)) for own in alarms]
    for body, result in zip(bodies, results, strict=True):
        body.add_results([result])
    if operation.kind == "If":
        raised = node.set_output(*results)
    else:
        raised = node.get_concatenated_slices(results[0].input_value(0), 0, 1, 1, -1, 0)
    first = next(own[0] for own in alarms if own)
    return Alarm(
        ops.not_equal(raised, np.int32(0)).output(0), f"within {describe(operation)}, {first.cause} or the like"
    )


def _alarms_in_body(graph: OperationGraph) -> list[Alarm]:
    empty = tensors_that_may_be_empty(graph, [])
    others = find_nan_hazards(graph, Signs(empty)).alarms + find_index_hazards(graph, can_guard=False).alarms
    return _common_alarms(graph, empty) + others


def _any(tests: list[Value]) -> Any:
    # The constant keeps OpenVINO from skipping this reduction when every test is empty.
    flat = [ops.constant(np.zeros(1, bool)), *(ops.reshape(test, [-1], False) for test in tests)]
    return ops.reduce_logical_or(ops.concat(flat, 0), [0], True)
