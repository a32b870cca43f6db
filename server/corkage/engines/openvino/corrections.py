"""Replaces operations that OpenVINO computes wrongly by others that mean the same."""

from typing import Any

import numpy as np
from openvino import opset15 as ops
from openvino.utils import replace_node

from corkage.engines.openvino.hazards.convolutions import has_open_sizes, may_convolve_wrongly
from corkage.engines.openvino.hazards.graph import bodies_of

_MASKS = ("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask", "ellipsis_mask")

# These tell a whole quotient from one that falls just short of it.
_STEPS = {
    "Floor",
    "Ceiling",
    "Round",
    "FloorMod",
    "Mod",
    "Equal",
    "NotEqual",
    "Less",
    "LessEqual",
    "Greater",
    "GreaterEqual",
}
# A quotient is still whole or not after these.
_KEEP_STEPS = {"Add", "Subtract", "Negative", "Abs", "Clamp", "Minimum", "Maximum", "Relu", "Convert"}
_KEEP_STEPS |= {"Reshape", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "StridedSlice", "Gather"}


def correct(model: Any) -> list[str]:
    """Changes the model in place, and gives the kinds of operation that it replaced."""
    replaced = []
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        replaced += [each for body in bodies_of(node) for each in correct(body)]
        if kind in _CORRECTIONS and (right := _CORRECTIONS[kind](node)):
            right.set_friendly_name(node.get_friendly_name())
            replace_node(node, right)
            replaced.append(kind)
    return replaced


def _stable_top_k(node: Any) -> Any:
    """Every framework puts the lower index first among equal values."""
    attributes = node.get_attributes()
    if attributes.get("stable") or not node.output(1).get_target_inputs():
        return None
    order = "value" if attributes["sort"] == "none" else attributes["sort"]
    index_type = node.get_output_element_type(1).to_string()
    return ops.topk(*node.input_values(), attributes["axis"], attributes["mode"], order, index_type, stable=True)


def _slice_and_then_add_axes(node: Any) -> Any:
    """The CPU plugin takes the wrong elements if one slice both drops an axis and adds one, as in `x[:, 0, None]`."""
    attributes, (data, *bounds) = node.get_attributes(), node.input_values()
    if not (any(attributes["new_axis_mask"]) and any(attributes["shrink_axis_mask"])):
        return None
    count = bounds[0].get_partial_shape()[0].get_length()
    masks = np.array([[*attributes[name], *[0] * count][:count] for name in _MASKS], bool)
    _, _, is_new, is_dropped, is_ellipsis = masks
    kept = np.flatnonzero(~is_new)
    begin, end, *strides = (ops.gather(each, kept, np.int64(0)) for each in bounds)
    steps = strides[0] if strides else np.ones(len(kept), np.int64)
    sliced = ops.strided_slice(data, begin, end, steps, *masks[:, kept].astype(int).tolist())
    # An axis after the ellipsis is counted from the end, since the ellipsis stands for any number of axes.
    stays = is_new | ~is_dropped
    axes = [
        -stays[place:].sum() if is_ellipsis[:place].any() else stays[:place].sum() for place in np.flatnonzero(is_new)
    ]
    return ops.unsqueeze(sliced, np.array(axes, np.int64))


def _convolve_and_then_stride(node: Any) -> Any:
    if not may_convolve_wrongly(node) or has_open_sizes(node):
        return None
    attributes = node.get_attributes()
    strides = [*attributes["strides"][:-1], 1]
    margins = (attributes[key] for key in ("pads_begin", "pads_end", "dilations"))
    return ops.slice(ops.convolution(*node.input_values(), strides, *margins), [0], [1], [1], [-1])


def _true_division(node: Any) -> Any:
    """OpenVINO would multiply by the divisor's reciprocal, and 41 times that of 41 is less than 1."""
    if not (node.get_output_element_type(0).is_real() and _leads_to_a_step(node)):
        return None
    dividend, divisor = node.input_values()
    # The plugin would still fold a constant divisor into a layer before it, so this one seems to be computed. A list of
    # sizes comes from no layer, and has to stay such that shapes can be worked out from it.
    if dividend.get_partial_shape().rank not in (0, 1):
        divisor = ops.select(ops.is_nan(dividend), divisor, divisor)
    kept = ops.divide(dividend, divisor)
    kept.get_rt_info()["nonconvertable_divide_0"] = ""
    return kept


def _leads_to_a_step(node: Any) -> bool:
    waiting, seen = [node], set[Any]()
    while waiting:
        for reader in {target.get_node() for target in waiting.pop().output(0).get_target_inputs()} - seen:
            kind = reader.get_type_name()
            if kind in _STEPS or (kind == "Convert" and not reader.get_output_element_type(0).is_real()):
                return True
            seen.add(reader)
            waiting += [reader] if kind in _KEEP_STEPS else []
    return False


_CORRECTIONS = {
    "Divide": _true_division,
    "TopK": _stable_top_k,
    "StridedSlice": _slice_and_then_add_axes,
    "Convolution": _convolve_and_then_stride,
}
