"""Changes a graph where ONNX Runtime would end the process or give a wrong answer.

Each such place gets the right answer, or a check that fails the run before any harm is done.
"""

import re
from pathlib import Path

from corkage.engines.onnx.editing import CHECK, Edit, Editor, Mend
from corkage.engines.onnx.model_info import TYPE_NUMBERS, OnnxModelInfo
from corkage.errors import InvalidRequest

_FLOATS = {TYPE_NUMBERS[name] for name in ("f16", "bf16", "f32", "f64")}
_FAILED_CHECK = re.compile(rf"Name:'[^']*{CHECK}(.*?) \(added \d+\)")
_OUT_OF_BOUNDS = "gets an index that is out of bounds"
# GridSample counts its reflections in 32 bits.
_FARTHEST_POINT = 1e8
_WITH_CAST_LIKE = 15
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


def mended(path: Path, onnx_info: OnnxModelInfo, *, on_cuda: bool = False) -> bytes | None:
    """The model to load in place of the file, or None if the file will do."""
    if not (mends := _mends_for(onnx_info, on_cuda=on_cuda)):
        return onnx_info.rewritten
    editor = Editor(onnx_info.rewritten or path.read_bytes())
    editor.apply(mends)
    return editor.model.SerializeToString() if editor.has_changed else onnx_info.rewritten


def _mends_for(onnx_info: OnnxModelInfo, *, on_cuda: bool) -> dict[str, Mend]:
    is_open = not all(port.shape.is_static for port in onnx_info.inputs)
    # A model with fixed inputs may still pick a varying number of elements, as a detector does.
    may_be_empty = is_open or not onnx_info.cost_follows_shape
    mends = _ALWAYS | (_FOR_EMPTY_TENSORS if may_be_empty else {}) | (_FOR_CUDA if on_cuda else {})
    return {operator: mend for operator, mend in mends.items() if operator in onnx_info.operators}


def failed_check(error: Exception) -> InvalidRequest | None:
    found = _FAILED_CHECK.search(str(error))
    return InvalidRequest(f"The model cannot run on these inputs - {found[1]}") if found else None


def _check_division(edit: Edit) -> None:
    """The processor traps on an integer division by zero, and on that of the lowest integer by -1."""
    dividend, divisor = edit.node.inputs
    if (given := edit.integers_of(divisor)) is not None and {0, -1}.isdisjoint(given):
        return
    kind = edit.type_of(divisor).element_type or edit.type_of(dividend).element_type
    if kind in _FLOATS:
        return
    by_minus_one = edit.is_zero(edit.add("Add", edit.cast(divisor, "f64"), edit.constant(1.0)))
    # FP64 cannot tell the lowest INT64 from its nearest neighbours, so those are refused too.
    limit = -(2.0**63) + 1024 if kind == TYPE_NUMBERS["i64"] else -(2.0**31) + 1
    is_lowest = edit.add("Less", edit.cast(dividend, "f64"), edit.constant(limit))
    traps = {
        "an integer by zero": edit.is_zero(divisor),
        "the lowest integer by -1": edit.add("And", is_lowest, by_minus_one),
    }
    for what, condition in traps.items():
        if kind is None and edit.scope.opset >= _WITH_CAST_LIKE:
            # Only the run can tell the type, and an integer's has no half.
            condition = edit.add("And", condition, edit.is_zero(edit.add("CastLike", edit.constant(0.5), divisor)))
        edit.hold_back(1, condition, f"divides {what}")


def _is_outside(edit: Edit, tensor: str, end: str, *, may_count_back: bool = False) -> str:
    values, end = edit.cast(tensor, "f64"), edit.cast(end, "f64")
    too_low = edit.add("Less", values, edit.add("Neg", end) if may_count_back else edit.constant(0.0))
    return edit.add("Or", too_low, edit.add("Not", edit.add("Less", values, end)))


def _size_of(edit: Edit, tensor: str, axis: int) -> str:
    return edit.add("Gather", edit.add("Shape", tensor), edit.constant([axis]))


def _check_not_negative(edit: Edit) -> None:
    """Split and ArrayFeatureExtractor check only the upper end of their sizes and indices."""
    tensor = "".join(edit.node.inputs[1:2])
    if not tensor or edit.scope.makers.get(tensor) == "ArgMax" or min(edit.integers_of(tensor) or [-1]) >= 0:
        return
    is_negative = edit.add("Less", edit.cast(tensor, "f64"), edit.constant(0.0))
    edit.hold_back(1, is_negative, "gets a negative size or index")


def _check_unpooling(edit: Edit) -> None:
    values, indices, *shape = edit.node.inputs
    zeros = edit.add("Sub", indices, indices)
    harmless = edit.add_like_node("MaxUnpool", values, zeros, *shape, attributes=("kernel_shape", "pads", "strides"))
    edit.hold_back(1, _is_outside(edit, indices, edit.add("Size", harmless)), _OUT_OF_BOUNDS)


def _check_regions(edit: Edit) -> None:
    images, _, indices = edit.node.inputs
    edit.hold_back(2, _is_outside(edit, indices, _size_of(edit, images, 0)), _OUT_OF_BOUNDS)


def _check_grid(edit: Edit) -> None:
    distances = edit.add("Abs", edit.cast(edit.node.inputs[1], "f64"))
    is_wild = edit.add("Not", edit.add("Less", distances, edit.constant(_FARTHEST_POINT)))
    edit.hold_back(1, is_wild, f"gets a point that is NaN or beyond {_FARTHEST_POINT:g}")


def _check_recurrence(edit: Edit) -> None:
    edit.hold_back(0, edit.is_zero(edit.add("Size", edit.node.inputs[0])), "cannot take an empty tensor")


def _check_concat(edit: Edit) -> None:
    """Concat does not check the other axes of an empty input, and leaves part of its output as it was in memory."""
    node = edit.node
    # Most of them only join shapes, and a check would keep those from being optimised.
    if len(node.inputs) < 2 or node.outputs[0] in edit.scope.shapes:
        return
    edit.go_past()
    unfilled = edit.add("Size", node.outputs[0])
    for tensor in node.inputs:
        unfilled = edit.add("Sub", unfilled, edit.add("Size", tensor))
    edit.refuse_if(edit.cast(unfilled, "boolean"), "gets inputs that do not fit together")


def _count_axes_forwards(edit: Edit) -> None:
    """A reduction overlooks a negative axis if its input is empty, and so gives the wrong shape."""
    node, attribute = edit.node, edit.attribute("axes") or edit.attribute("axis")
    if source := "".join(node.inputs[1:2]):
        axes = edit.integers_of(source)
    else:
        axes = (list(attribute.integers) or [attribute.integer]) if attribute else []
    if axes is not None and min(axes, default=0) >= 0:
        return
    if axes is None or not (rank := edit.type_of(node.inputs[0]).rank):
        edit.refuse_if(edit.is_zero(edit.add("Size", node.inputs[0])), "cannot take an empty tensor")
        return
    forwards, edit.editor.has_changed = [axis + rank * (axis < 0) for axis in axes], True
    if not attribute:
        node.inputs[1] = edit.constant(forwards)
    elif attribute.integers:
        attribute.integers[:] = forwards
    else:
        attribute.integer = forwards[0]


def _centre_layer(edit: Edit) -> None:
    """Its variance is the mean square less the squared mean, which cancels out for values far from zero.

    Taking the mean off first changes nothing else.
    """
    node, values = edit.node, edit.node.inputs[0]
    if not edit.attribute("axis") or edit.integer("axis", -1) == -1:
        node.inputs[0], means = _centred(edit, values)
    else:
        centred, means = _centred(edit, edit.add_like_node("Flatten", values, attributes=("axis",)))
        node.inputs[0] = edit.add("Reshape", centred, edit.add("Shape", values))
    if wanted := "".join(node.outputs[1:2]):
        edit.go_past()
        node.outputs[1] = rest = edit.new_name()
        edit.add("Add", rest, edit.add("Reshape", edit.cast(means, "f32"), edit.add("Shape", rest)), output=wanted)


def _centre_groups(edit: Edit) -> None:
    values = edit.node.inputs[0]
    groups = edit.add("Reshape", values, edit.constant([0, edit.integer("num_groups", 1) or 1, -1]))
    edit.node.inputs[0] = edit.add("Reshape", _centred(edit, groups)[0], edit.add("Shape", values))


def _centred(edit: Edit, values: str) -> tuple[str, str]:
    # ReduceMean changed its form in opset 18, and a function's nodes have to suit its own opset and the model's.
    shares = edit.add("Div", values, edit.add("CastLike", _size_of(edit, values, -1), values))
    means = edit.add("ReduceSum", shares, edit.constant([-1]))
    return edit.add("Sub", values, means), means


def _check_indices(edit: Edit) -> None:
    table, indices = edit.node.inputs[:2]
    if edit.node.outputs[0] not in edit.scope.shapes:
        rows = _size_of(edit, table, edit.integer("axis", 0))
        edit.hold_back(1, _is_outside(edit, indices, rows, may_count_back=True), _OUT_OF_BOUNDS)


def _check_coordinates(edit: Edit) -> None:
    (table, indices), first = edit.node.inputs[:2], edit.constant([edit.integer("batch_dims", 0)])
    sizes = edit.add("Slice", edit.add("Shape", table), first, edit.add("Add", first, _size_of(edit, indices, -1)))
    edit.hold_back(1, _is_outside(edit, indices, sizes, may_count_back=True), _OUT_OF_BOUNDS)


_ALWAYS: dict[str, Mend] = {
    **dict.fromkeys(("Div", "Mod"), _check_division),
    **dict.fromkeys(("Split", "ArrayFeatureExtractor"), _check_not_negative),
    **dict.fromkeys(("LSTM", "GRU", "DynamicQuantizeLSTM"), _check_recurrence),
    "MaxUnpool": _check_unpooling,
    "RoiAlign": _check_regions,
    "GridSample": _check_grid,
    "LayerNormalization": _centre_layer,
    "GroupNormalization": _centre_groups,
}
_FOR_EMPTY_TENSORS: dict[str, Mend] = {
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _count_axes_forwards),
    "Concat": _check_concat,
}
# The CPU provider checks these indices itself.
_FOR_CUDA: dict[str, Mend] = {
    **dict.fromkeys(("Gather", "GatherElements", "ScatterElements"), _check_indices),
    **dict.fromkeys(("GatherND", "ScatterND"), _check_coordinates),
}
