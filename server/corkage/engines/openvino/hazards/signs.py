"""Proves that a tensor holds no zero or no negative number, as for a size or for a variance plus epsilon."""

from typing import NamedTuple

from corkage.engines.openvino.hazards.graph import REARRANGING, Value, constant_of

# Proofs are short in real models, and this keeps the recursion within Python's limit.
_LONGEST_PROOF = 60
_KEEP_SIGN = REARRANGING | {"Sqrt", "ReduceMax", "ReduceMin"}


class Sign(NamedTuple):
    non_zero: bool = False
    non_negative: bool = False

    @property
    def positive(self) -> bool:
        return self.non_zero and self.non_negative


class Signs:
    """Works out, and caches, what can be proved about the sign of each tensor in a graph."""

    def __init__(self, may_be_empty: set[Value]) -> None:
        self._may_be_empty = may_be_empty
        self._known: dict[Value, Sign] = {}

    def of(self, value: Value, depth: int = 0) -> Sign:
        if value not in self._known:
            self._known[value] = self._prove(value, depth + 1) if depth < _LONGEST_PROOF else Sign()
        return self._known[value]

    def _prove(self, value: Value, depth: int) -> Sign:
        node = value.get_node()
        kind, inputs = node.get_type_name(), node.input_values()

        def operands(values: list[Value] = inputs) -> list[Sign]:
            return [self.of(each, depth) for each in values]

        match kind:
            case "Constant" if (elements := constant_of(value)) is not None:
                return Sign(bool((elements != 0).all()), bool((elements >= 0).all()))
            case "ShapeOf":
                return Sign(inputs[0] not in self._may_be_empty, True)
            case "Exp" | "Sigmoid" | "Softmax" | "SoftPlus" | "Relu" | "ReduceL1" | "ReduceL2" | "SquaredDifference":
                return Sign(non_negative=True)
            case "Abs":
                return Sign(self.of(inputs[0], depth).non_zero, True)
            case "Convert" if value.get_element_type().is_real() or inputs[0].get_element_type().is_integral():
                sign = self.of(inputs[0], depth)
                return Sign(sign.non_zero, sign.non_negative or not inputs[0].get_element_type().is_signed())
            case "Clamp":
                lowest = node.get_attributes()["min"]
                return Sign(lowest > 0, lowest >= 0)
            case "Maximum":
                return Sign(any(each.positive for each in operands()), any(each.non_negative for each in operands()))
            case "Add" if all(each.non_negative for each in operands()):
                return Sign(any(each.positive for each in operands()), True)
            case "Multiply" if inputs[0] == inputs[1]:
                return Sign(self.of(inputs[0], depth).non_zero, True)
            case "Divide" if value.get_element_type().is_real():
                return _common(operands())
            case "Multiply" | "Concat" | "Minimum":
                return _common(operands())
            case "Select":
                return _common(operands(inputs[1:]))
            case "Power":
                base, exponent = self.of(inputs[0], depth), constant_of(inputs[1])
                return Sign(base.non_zero, base.non_negative or (exponent is not None and not (exponent % 2).any()))
            case "ReduceSum" | "ReduceMean" | "ReduceProd" | "CumSum":
                sign = self.of(inputs[0], depth)
                return Sign(sign.positive and kind != "CumSum", sign.non_negative)
            case _ if kind in _KEEP_SIGN:
                return self.of(inputs[0], depth)
        return Sign()


def _common(signs: list[Sign]) -> Sign:
    return Sign(all(each.non_zero for each in signs), all(each.non_negative for each in signs))
