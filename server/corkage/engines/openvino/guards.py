"""Finds the inputs of a graph whose values have to be checked before they reach the plugin."""

from collections.abc import Iterator
from typing import Any

from corkage.engines.value_guards import CUT_TO_32_BITS, Guard, divides, fits_32_bits, indexes_a_table
from corkage.tensors.ports import Ports

_KEEP_VALUES = frozenset({"Convert", "Reshape", "Squeeze", "Unsqueeze"})


def find_guards(model: Any, inputs: Ports) -> list[Guard]:
    guards = [fits_32_bits(port.index) for port in inputs if port.datatype in CUT_TO_32_BITS]
    for port in inputs:
        if "INT" not in port.datatype or port.element_type.bits < 8:
            continue
        for node, was_reshaped in _second_operand_of(model.inputs[port.index]):
            kind, table = node.get_type_name(), node.get_input_partial_shape(0)
            if kind in ("Divide", "Mod", "FloorMod") and node.get_output_element_type(0).is_integral():
                guards.append(divides(port.index))
            elif table.rank.is_dynamic:
                continue
            elif kind == "Gather" and (axis := node.input_value(2).get_node()).get_type_name() == "Constant":
                if (rows := table[int(axis.data.flat[0]) % len(table)]).is_static:
                    guards.append(indexes_a_table(port.index, rows.get_length()))
            elif kind == "GatherND" and not was_reshaped and port.shape.rank:
                axes = list(table)[node.get_attributes()["batch_dims"] :]
                guards += [indexes_a_table(port.index, n.get_length(), i) for i, n in enumerate(axes) if n.is_static]
    return guards


def _second_operand_of(output: Any, *, was_reshaped: bool = False) -> Iterator[tuple[Any, bool]]:
    for target in output.get_target_inputs():
        node = target.get_node()
        if target.get_index() == 1:
            yield node, was_reshaped
        elif target.get_index() == 0 and node.get_type_name() in _KEEP_VALUES:
            reshapes = was_reshaped or node.get_type_name() != "Convert"
            yield from _second_operand_of(node.output(0), was_reshaped=reshapes)
