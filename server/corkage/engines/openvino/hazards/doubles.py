"""OpenVINO computes FP64 as FP32, even where it only passes a value on."""

from corkage.engines.openvino.hazards.graph import OperationGraph, Value, bodies_of, describe
from corkage.errors import Declined

_NARROWER = ("f32", "f16", "bf16")


def refuse_fp64(graph: OperationGraph) -> None:
    """Raises Declined, unless a request's FP64 values are only converted from or to a narrower float."""
    for operation in graph.operations:
        node, kind, inputs, _ = operation
        for body in bodies_of(node):
            refuse_fp64(OperationGraph(body))
        for value in inputs:
            if _type(value) != "f64" or value not in graph.from_request or kind == "ShapeOf":
                continue
            maker = value.get_node()
            is_widened = maker.get_type_name() == "Convert" and _type(maker.input_value(0)) in _NARROWER
            if not (kind == "Result" and is_widened) and not (kind == "Convert" and _type(node.output(0)) in _NARROWER):
                raise Declined(
                    f"OpenVINO would compute FP64 as FP32 in {describe(operation)}; export the model in FP32, or serve "
                    "it as ONNX with no backend, target_device, shape or preprocessing"
                )


def _type(value: Value) -> str:
    return str(value.get_element_type().to_string())
