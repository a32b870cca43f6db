"""The CPU plugin generates a kernel for a run of operations at its first inference, and uses it for other shapes too.

If the last axis was 1 in that inference, as in a warm-up, attention over 16 or more keys is wrong from then on.
"""

from typing import Any

WITH_GENERATED_KERNELS, WITHOUT_GENERATED_KERNELS = {"SNIPPETS_MODE": "ENABLE"}, {"SNIPPETS_MODE": "DISABLE"}


def has_open_last_axis(model: Any) -> bool:
    shapes = (output.get_partial_shape() for operation in model.get_ops() for output in operation.outputs())
    return any(shape.is_dynamic and (shape.rank.is_dynamic or shape[len(shape) - 1].is_dynamic) for shape in shapes)
