"""The classes of scikit-learn's and similar classifiers, and their ZipMap, whose maps KServe cannot carry."""

from collections.abc import Iterable

from corkage.engines.onnx import messages
from corkage.engines.onnx.constants import integers_in, texts_in

_FP32, _FP64 = 1, 11
# The second output of each has a score for each of its classes, in their order.
_CLASSIFIERS = ("LinearClassifier", "TreeEnsembleClassifier", "SVMClassifier")
_KEEPS_COLUMNS = ("Identity", "Cast", "Normalizer", "Softmax", "Mul")


def trained_labels(graph: messages.Graph) -> dict[int, list[str]]:
    """The classes of each output that holds a classifier's scores, by the output's index.

    An empty list marks an output that only looks like such scores.
    """
    floats = [index for index, each in enumerate(graph.outputs) if each.type.tensor.element_type in (_FP32, _FP64)]
    # Most exports pick the best class from a constant list, and in an ensemble the last to do so has the say.
    if labels := _picked_from(graph):
        return dict.fromkeys(floats, labels) if len(floats) == 1 else {}
    classifiers = [node for node in graph.nodes if node.operator.endswith("Classifier")]
    if len(classifiers) != 1 or (classifier := classifiers[0]).operator not in _CLASSIFIERS:
        return {}
    if classifier.operator == "SVMClassifier" and not any(each.name == "prob_a" for each in classifier.attributes):
        # These are margins between pairs of classes, and for two classes they come in reverse order.
        return {index: [] for index in floats}
    labels = _labels_in(each for each in classifier.attributes if each.name.startswith("classlabels_"))
    scores = set(classifier.outputs[1:])
    for node in graph.nodes:
        if node.operator in _KEEPS_COLUMNS and scores.intersection(node.inputs):
            scores.update(node.outputs)
    return {index: labels for index, output in enumerate(graph.outputs) if output.name in scores}


def _picked_from(graph: messages.Graph) -> list[str]:
    best = {name for node in graph.nodes if node.operator == "ArgMax" for name in node.outputs}
    lists = [
        node.inputs[0] for node in graph.nodes if node.operator == "ArrayFeatureExtractor" and best & {*node.inputs[1:]}
    ]
    for constant in (each for each in graph.initializers if [each.name] == lists[-1:]):
        return [*map(str, integers_in(constant) or ()), *texts_in(constant)]
    return []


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
