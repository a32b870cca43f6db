"""Classifiers from scikit-learn end in ZipMap, which turns each row of scores into a map that KServe cannot carry."""

from corkage.engines.onnx import messages

_FP32 = 1


def flatten_class_maps(model: messages.Model) -> list[str]:
    """Replaces each ZipMap output with the matrix of scores. Returns the column labels, or [] without a ZipMap."""
    graph = model.graph
    labels: list[str] = []
    # Exporters may pass the maps through Identity on the way out. Nodes are in the order that they run.
    class_counts: dict[str, int] = {}
    for node in graph.nodes:
        if node.operator == "ZipMap":
            labels = [str(label) for attribute in node.attributes for label in attribute.integers]
            labels += [label.decode(errors="replace") for attribute in node.attributes for label in attribute.strings]
            class_counts |= dict.fromkeys(node.outputs, len(labels))
            node.operator, node.domain = "Identity", ""
            del node.attributes[:]
        elif node.operator == "Identity" and node.inputs and node.inputs[0] in class_counts:
            class_counts |= dict.fromkeys(node.outputs, class_counts[node.inputs[0]])

    for value in (*graph.outputs, *graph.intermediates):
        if value.name in class_counts:
            shape = messages.Shape(dimensions=[messages.Dimension(), messages.Dimension(size=class_counts[value.name])])
            value.type.CopyFrom(messages.Type(tensor=messages.TensorType(element_type=_FP32, shape=shape)))
    if class_counts and not any(operators.domain in ("", "ai.onnx") for operators in model.operator_sets):
        model.operator_sets.add(domain="", version=13)
    return labels
