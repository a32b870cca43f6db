"""A model's operations in the order that they run, and what is known of its tensors without running it."""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from openvino import opset15 as ops

# A Value is one output of an OpenVINO node.
Value = Any

# These operations only pick, repeat or rearrange the elements of their first input.
REARRANGING = frozenset(
    {
        *("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Reverse", "ReverseSequence", "Roll"),
        *("Slice", "StridedSlice", "Split", "VariadicSplit", "Broadcast", "Tile"),
        *("Gather", "GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth", "ShuffleChannels"),
    }
)
# These operations may take elements from several inputs, but do not change any element.
MOVING = REARRANGING | {"Concat", "Select", "Pad", "ScatterUpdate", "SliceScatter", "ReadValue", "Assign", "Result"}
COMPARING = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"})
CONTROL_FLOW = frozenset({"If", "Loop", "TensorIterator"})


class Operation(NamedTuple):
    node: Any
    kind: str
    inputs: list[Value]
    outputs: list[Value]


class Alarm(NamedTuple):
    """A test that is added to the graph. If it holds for a request, the answer cannot be trusted."""

    # The test is a boolean tensor of any shape. One true element raises the alarm.
    test: Value
    # The cause says what went wrong, as a clause that can stand alone in an error message.
    cause: str
    # This is false if the request is not valid or most unlikely, so that little is gained by going to another engine.
    is_drawback: bool = True


class OperationGraph:
    """A model's operations in running order, and which inputs each tensor depends on."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.inputs: list[Value] = [parameter.output(0) for parameter in model.get_parameters()]
        self.operations = [
            Operation(node, kind, node.input_values(), node.outputs())
            for node in model.get_ordered_ops()
            if (kind := node.get_type_name()) not in ("Constant", "Parameter")
        ]
        # These tensors depend on the values in a request, and not only on its shapes.
        self.from_request = set(self.inputs)
        # Each tensor has a bit mask of the inputs that it depends on, whether by value or by shape.
        self._input_bits = {value: 1 << index for index, value in enumerate(self.inputs)}
        self._open_inputs = union(
            self._input_bits, [each for each in self.inputs if each.get_partial_shape().is_dynamic]
        )
        for _, kind, inputs, outputs in self.operations:
            self._input_bits |= dict.fromkeys(outputs, union(self._input_bits, inputs))
            if kind != "ShapeOf" and not self.from_request.isdisjoint(inputs):
                self.from_request.update(outputs)

    def varies(self, value: Value) -> bool:
        """Whether requests can change the tensor, by their values or by their shapes."""
        return value in self.from_request or bool(self._input_bits.get(value, 0) & self._open_inputs)

    def outputs_that_need(self, input_index: int) -> list[int]:
        results = self.model.get_results()
        return [index for index, each in enumerate(results) if self._input_bits[each.output(0)] >> input_index & 1]


def bodies_of(node: Any) -> list[Any]:
    """The branches of an If, or the body of a loop."""
    if (kind := node.get_type_name()) not in CONTROL_FLOW:
        return []
    return [node.get_then_body(), node.get_else_body()] if kind == "If" else [node.get_function()]


def disarm(operation: Operation, position: int, test: Value, harmless: int) -> None:
    """Gives the operation a harmless number in place of each element of that input for which the test holds."""
    given = operation.node.input_value(position)
    stand_in = ops.constant(harmless, given.get_element_type())
    operation.node.input(position).replace_source_output(ops.select(test, stand_in, given).output(0))


def union(bits: dict[Value, int], values: list[Value]) -> int:
    return reduce(or_, [bits.get(value, 0) for value in values], 0)


def constant_of(value: Value) -> Any:
    """The elements of a constant, looking through changes of type or shape. Returns None for any other tensor."""
    node = value.get_node()
    while node.get_type_name() in ("Convert", "Unsqueeze", "Squeeze", "Reshape"):
        node = node.input_value(0).get_node()
    if node.get_type_name() != "Constant":
        return None
    element_type = node.get_element_type()
    # NumPy would misread the other element types, such as BF16 and those narrower than a byte.
    is_plain = element_type.to_string() in ("f16", "f32", "f64") or element_type.is_integral()
    return node.data if is_plain and element_type.bitwidth >= 8 else None


def describe(operation: Operation) -> str:
    return f"{operation.kind} {operation.node.get_friendly_name()[-80:]!r}"
