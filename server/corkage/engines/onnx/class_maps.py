"""The classes of scikit-learn's and similar classifiers, and their ZipMap, whose maps KServe cannot carry."""

from collections.abc import Iterable

from corkage.engines.onnx import messages

_FP32 = 1
# The second output of each has a score for each of its classes, in their order.
_CLASSIFIERS = ("LinearClassifier", "TreeEnsembleClassifier")
_KEEPS_COLUMNS = ("Identity", "Cast", "Normalizer", "Softmax", "Mul")


def trained_labels(graph: messages.Graph) -> dict[int, list[str]]:
    """The classes of each output that holds a classifier's scores, by the output's index."""
    classifiers = [node for node in graph.nodes if node.operator.endswith("Classifier")]
    # One of several, as in an ensemble, may know its classes only by their positions.
    if len(classifiers) != 1 or classifiers[0].operator not in _CLASSIFIERS:
        return {}
    labels = _labels_in(each for each in classifiers[0].attributes if each.name.startswith("classlabels_"))
    scores = set(classifiers[0].outputs[1:])
    for node in graph.nodes:
        if node.operator in _KEEPS_COLUMNS and scores.intersection(node.inputs):
            scores.update(node.outputs)
    return {index: labels for index, output in enumerate(graph.outputs) if output.name in scores}


def _labels_in(attributes: Iterable[messages.Attribute]) -> list[str]:
    return [
        label.decode(errors="replace") if isinstance(label, bytes) else str(label)
        for attribute in attributes
        for label in (*attribute.integers, *attribute.strings)
    ]


def flatten_class_maps(model: messages.Model) -> list[str]:
    """Replaces each ZipMap output with the matrix of scores. Returns the column labels, or [] without a ZipMap."""
    graph = model.graph
    labels: list[str] = []
    # Exporters may pass the maps through Identity on the way out. Nodes are in the order that they run.
    class_counts: dict[str, int] = {}
    for node in graph.nodes:
        if node.operator == "ZipMap":
            labels = _labels_in(node.attributes)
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
