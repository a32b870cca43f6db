"""Walks an ONNX model's nodes, and lets a mend put further nodes before and after each."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from corkage.engines.onnx import messages
from corkage.engines.onnx.constants import integers_in
from corkage.engines.onnx.model_info import TYPE_NUMBERS
from corkage_client.wire.datatypes import Array

# A check's node has this in front of its complaint as its name, which ONNX Runtime quotes when the node fails.
CHECK = "check: "
_STANDARD_DOMAINS = ("", "ai.onnx")
# In any other domain, a function of the model's own may have the name of a standard operator.
_KNOWN_DOMAINS = (*_STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft")
# These are the numbers of ONNX's kinds of attribute.
_INTEGER, _CONSTANT, _INTEGERS = 2, 4, 7
# A constant with more elements is no shape, so inference does not need its values.
_MOST_SIZES = 1024


class OnnxType(NamedTuple):
    """Each part is None where ONNX cannot infer it."""

    element_type: int | None = None
    rank: int | None = None


class Editor:
    """Applies mends to a model, and knows what they need to know about its tensors."""

    def __init__(self, content: bytes) -> None:
        self._content, self.model = content, messages.Model.FromString(content)
        self.numbers, self.has_changed = count(), False

    def apply(self, mends: Mapping[str, "Mend"]) -> None:
        graph = self.model.graph
        self._apply_within(graph.nodes, Scope(_by_name(graph), set(), {}, _opset(self.model), False), mends)
        for function in self.model.functions:
            self._apply_within(function.nodes, Scope({}, set(), {}, _opset(function), True), mends)

    def _apply_within(self, nodes: Any, scope: "Scope", mends: Mapping[str, "Mend"]) -> None:
        constants, shapes, makers, *_ = scope
        shapes.update(["", *constants])
        edits: list[tuple[int, Edit]] = []
        for position, node in enumerate(nodes):
            bodies = [attribute.graph for attribute in node.attributes if attribute.graph.nodes]
            for body in bodies:
                inner = scope._replace(constants=constants | _by_name(body), shapes=set(shapes), makers={})
                self._apply_within(body.nodes, inner, mends)
            if node.operator == "Constant" and node.attributes and node.attributes[0].HasField("constant"):
                constants[node.outputs[0]] = node.attributes[0].constant
            if node.operator in ("Shape", "Size") or (not bodies and shapes.issuperset(node.inputs)):
                shapes.update(node.outputs)
            makers |= dict.fromkeys(node.outputs, node.operator)
            if (mend := mends.get(node.operator)) and node.domain in _KNOWN_DOMAINS and node.inputs and node.outputs:
                edits.append((position, edit := Edit(self, node, scope)))
                mend(edit)
        for position, edit in reversed(edits):
            for place, added in ((position + 1, edit.after), (position, edit.before)):
                self.has_changed |= bool(added)
                for each in reversed(added):
                    nodes.insert(place, each)

    @cached_property
    def types(self) -> dict[str, OnnxType]:
        # This import takes a tenth of a second, and most models need no types.
        import onnx

        model = onnx.load_from_string(self._content)
        known = {each.name: OnnxType(each.data_type, len(each.dims)) for each in model.graph.initializer}
        for weights in model.graph.initializer:
            if math.prod(weights.dims) > _MOST_SIZES:
                weights.ClearField("raw_data")
        # Exporters declare wrong shapes often enough, and ONNX Runtime goes by what it finds.
        for declared in (*model.graph.value_info, *model.graph.output):
            if declared.type.HasField("tensor_type"):
                declared.type.tensor_type.ClearField("shape")
        try:
            inferred = messages.Model.FromString(onnx.shape_inference.infer_shapes(model).SerializeToString())
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return known
        for value in _values(inferred.graph):
            tensor = value.type.tensor
            own = OnnxType(
                tensor.element_type or None, len(tensor.shape.dimensions) if tensor.HasField("shape") else None
            )
            # Two branches may each have a tensor of one name.
            known[value.name] = own if known.get(value.name, own) == own else OnnxType()
        return known


class Scope(NamedTuple):
    """What is known of the tensors that a node can read."""

    constants: dict[str, messages.Constant]
    # These tensors follow from constants and from the shapes of others, and not from a request's values.
    shapes: set[str]
    # This has the operator that makes each tensor.
    makers: dict[str, str]
    opset: int
    # A function's tensors have other types in each call.
    is_function: bool


class Edit:
    """The change to one node. New nodes go before it, until `go_past` is called."""

    def __init__(self, editor: Editor, node: messages.Node, scope: Scope) -> None:
        self.editor, self.node, self.scope = editor, node, scope
        self.before: list[messages.Node] = []
        self.after: list[messages.Node] = []
        self._added = self.before

    def go_past(self) -> None:
        self._added = self.after

    def attribute(self, name: str) -> messages.Attribute | None:
        return next((each for each in self.node.attributes if each.name == name), None)

    def integer(self, name: str, default: int) -> int:
        return attribute.integer if (attribute := self.attribute(name)) else default

    def integers_of(self, tensor: str) -> list[int] | None:
        """The values of a constant of integers, or None for any other tensor."""
        return integers_in(constant) if (constant := self.scope.constants.get(tensor)) else None

    def type_of(self, tensor: str) -> OnnxType:
        if constant := self.scope.constants.get(tensor):
            return OnnxType(constant.element_type, len(constant.sizes))
        return OnnxType() if self.scope.is_function else self.editor.types.get(tensor, OnnxType())

    def new_name(self) -> str:
        return f"added {next(self.editor.numbers)}"

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: int | list[int]) -> str:
        node = messages.Node(operator=operator, inputs=inputs, outputs=[output or self.new_name()])
        for name, value in attributes.items():
            if isinstance(value, list):
                node.attributes.add(name=name, kind=_INTEGERS, integers=value)
            else:
                node.attributes.add(name=name, kind=_INTEGER, integer=value)
        self._added.append(node)
        return node.outputs[0]

    def add_like_node(self, operator: str, *inputs: str, attributes: tuple[str, ...]) -> str:
        """Adds a node with some of the edited node's attributes, which within a function need not have a value yet."""
        output = self.add(operator, *inputs)
        self._added[-1].attributes.extend(each for each in self.node.attributes if each.name in attributes)
        return output

    def constant(self, values: float | list[int]) -> str:
        """A list becomes INT64, and a single number FP64."""
        array: Array = np.array(values, "<i8" if isinstance(values, list) else "<f8")
        constant = messages.Constant.FromString(messages.ConstantValues(raw=array.tobytes()).SerializeToString())
        constant.element_type = TYPE_NUMBERS["i64" if array.ndim else "f64"]
        constant.sizes.extend(array.shape)
        output = self.add("Constant")
        self._added[-1].attributes.add(name="value", kind=_CONSTANT, constant=constant)
        return output

    def cast(self, tensor: str, to: str) -> str:
        return self.add("Cast", tensor, to=TYPE_NUMBERS[to])

    def is_zero(self, tensor: str) -> str:
        return self.add("Not", self.cast(tensor, "boolean"))

    def refuse_if(self, condition: str, complaint: str) -> str:
        """Fails the run if any element of the condition holds, through a Reshape that then asks for too many elements.

        Gives a single 1. ONNX Runtime runs the check even if nothing reads that.
        """
        flags = self.cast(self.add("Reshape", condition, self.constant([-1])), "f32")
        size = self.add("Add", self.cast(self.add("ReduceSum", flags), "i64"), self.constant([1]))
        one = self.add("Reshape", self.constant([1]), size)
        self._added[-1].name = f"{CHECK}{self.node.operator} {complaint} ({one})"
        return one

    def hold_back(self, position: int, condition: str, complaint: str) -> None:
        """As `refuse_if`, but the node gets this input only once the check has passed, and so never runs otherwise."""
        tensor, one = self.node.inputs[position], self.refuse_if(condition, complaint)
        # Expanding to no axes changes nothing, and ONNX can still infer the tensor's shape.
        self.node.inputs[position] = self.add("Expand", tensor, self.add("Gather", one, self.constant([])))


Mend = Callable[[Edit], None]


def _opset(owner: messages.Model | messages.Function) -> int:
    """Raises it to 8 if it is lower. That brought Expand, and changed the meaning of nothing that ONNX Runtime runs."""
    standard = [each for each in owner.operator_sets if each.domain in _STANDARD_DOMAINS]
    first = standard[0] if standard else owner.operator_sets.add(domain="")
    first.version = max(first.version, 8)
    return first.version


def _by_name(graph: messages.Graph) -> dict[str, messages.Constant]:
    return {constant.name: constant for constant in graph.initializers}


def _values(graph: messages.Graph) -> Iterator[messages.Value]:
    yield from (*graph.inputs, *graph.intermediates, *graph.outputs)
    for attribute in (each for node in graph.nodes for each in node.attributes if each.graph.nodes):
        yield from _values(attribute.graph)
