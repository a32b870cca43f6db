"""Carries strings into and out of a graph as plain tensors: begins, ends and bytes.

OpenVINO's Python binding passes strings as fixed-width NumPy arrays, which drop trailing zero bytes and give every
element the memory of the longest.
"""

from typing import Any

import numpy as np
import openvino as ov
from openvino import opset15

from corkage.tensors.strings import checked_spans
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

# A string output has four parts: begins, ends, bytes and shape. The shape is needed because the CPU plugin does not
# unpack an empty tensor, so the other parts cannot show it.
OUTPUT_PARTS = 4


def with_plain_string_ports(model: Any) -> Any:
    """The model with each string port replaced by its parts, keeping the order of the ports."""
    if not any(port.get_element_type() == ov.Type.string for port in (*model.inputs, *model.outputs)):
        return model
    model = model.clone()
    parameters: list[Any] = []
    results: list[Any] = []
    for parameter in model.get_parameters():
        parts = [parameter]
        if parameter.get_element_type() == ov.Type.string:
            shape = parameter.get_partial_shape()
            parts = [opset15.parameter(shape, np.int32), opset15.parameter(shape, np.int32)]
            parts.append(opset15.parameter([-1], np.uint8))
            packed = opset15.string_tensor_pack(*parts).output(0)
            for consumer in parameter.output(0).get_target_inputs():
                consumer.replace_source_output(packed)
        parameters += parts
    for result in model.get_results():
        if result.get_element_type() == ov.Type.string:
            strings = result.input_value(0)
            results += map(
                opset15.result, [*opset15.string_tensor_unpack(strings).outputs(), opset15.shape_of(strings)]
            )
        else:
            results.append(result)
    return ov.Model(results, model.get_sinks(), parameters, model.get_friendly_name())


def string_parts(tensor: Tensor) -> list[Array]:
    begins, ends = (offsets.astype(np.int32).reshape(tensor.shape) for offsets in checked_spans(tensor))
    return [begins, ends, tensor.array]


def join_string_parts(name: str, begins: Array, ends: Array, text: Array, shape: Array) -> Tensor:
    spans = zip(begins.flat, ends.flat, strict=True) if shape.all() else ()
    return Tensor.from_elements(name, (text[begin:end].tobytes() for begin, end in spans), shape.tolist())
