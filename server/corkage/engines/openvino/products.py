"""Puts a model's products with constant matrices into 8 bits, which is nearly all the work of a transformer.

NNCF can do both steps, but MiniLM's vectors then move several times as far or more, and it is not always installed.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
from openvino import opset15 as ops

from corkage.engines.openvino.core import core
from corkage.engines.openvino.hazards.generated_kernels import WITHOUT_GENERATED_KERNELS
from corkage.engines.openvino.precision import GROUP_SIZE
from corkage_client.wire.datatypes import Array

# A narrower one, such as the last layer of a classifier, takes no time and decides much.
_NARROWEST_MATRIX = 32
# A few channels are far wider than the rest. This share of the imbalance, as an exponent, is moved into the weights.
_SMOOTHING = 0.8
_TINY = np.finfo(np.float32).tiny


class Channels(NamedTuple):
    """Where the values of each channel of one tensor lie."""

    mean: Array
    reach: Array


def large_products(model: Any) -> list[Any]:
    products = [node for node in model.get_ordered_ops() if _constant_factor(node) is not None]
    # Beside the products for each token, one for a whole text takes no time.
    return [node for node in products if node.get_output_partial_shape(0).rank != 2] or products


def normalised_products(model: Any) -> list[Any]:
    """Those whose input comes from a layer normalisation, and so keeps to much the same range for any request."""
    return [node for node in large_products(model) if _is_normalised(node.input_value(0).get_node())]


def narrow_weights(products: Iterable[Any]) -> None:
    """Each group of weights gets a scale of its own. The engine rounds a request's values in the same groups."""
    for node in products:
        columns = _columns(node)
        size = columns.shape[1] if columns.shape[1] % GROUP_SIZE else GROUP_SIZE
        weights = ops.reshape(_in_8_bits(columns.reshape(len(columns), -1, size)), list(columns.shape), False)
        _replace(node, ops.matmul(node.input_value(0), weights, False, True))


def fix_ranges(model: Any, products: Sequence[Any], feeds: Iterable[Sequence[Array]]) -> None:
    """Has the products' inputs rounded within the ranges that the feeds give them, which halves their time again."""
    by_input: dict[Any, list[Any]] = {}
    for node in products:
        by_input.setdefault(node.input_value(0), []).append(node)
    for (values, nodes), (mean, reach) in zip(by_input.items(), _measure(model, list(by_input), feeds), strict=True):
        weight = np.max([np.abs(_columns(node)).max(0) for node in nodes], axis=0)
        balance = reach**_SMOOTHING / np.maximum(weight, 1e-5) ** (1 - _SMOOTHING)
        step = np.float32(balance * (reach / balance).max() / 127)
        in_steps = ops.add(ops.multiply(values, 1 / step), -mean / step)
        rounded = ops.fake_quantize(in_steps, *map(np.float32, (-128, 127, -128, 127)), 256)
        for node in nodes:
            columns = _columns(node)
            _replace(node, ops.add(ops.matmul(rounded, _in_8_bits(columns * step), False, True), columns @ mean))


def _measure(model: Any, tensors: list[Any], feeds: Iterable[Sequence[Array]]) -> list[Channels]:
    exact = {"INFERENCE_PRECISION_HINT": "f32", **WITHOUT_GENERATED_KERNELS}
    request = core().compile_model(ov.Model(tensors, model.get_parameters()), "CPU", exact).create_infer_request()
    seen: list[list[tuple[Array, Array, Array, int]]] = [[] for _ in tensors]
    for feed in feeds:
        request.start_async(list(feed))
        request.wait()
        for own, output in zip(seen, request.output_tensors, strict=True):
            rows = output.data.reshape(-1, output.shape[-1])
            own.append((rows.min(0), rows.max(0), rows.sum(0), len(rows)))

    def channels(lows: Any, highs: Any, sums: Any, counts: Any) -> Channels:
        mean = (np.sum(sums, axis=0) / sum(counts)).astype(np.float32)
        reach = np.maximum(np.max(highs, axis=0) - mean, mean - np.min(lows, axis=0))
        # A channel that happened to be quiet in the samples still gets some room.
        return Channels(mean, np.maximum(reach, max(np.median(reach) / 2, 1e-6)))

    return [channels(*zip(*own, strict=True)) for own in seen]


def _in_8_bits(weights: Array) -> Any:
    """With a scale for each run of them along the last axis."""
    scales = np.ascontiguousarray(np.maximum(np.abs(weights).max(-1, keepdims=True) / 127, _TINY), np.float32)
    narrow = ops.constant(np.rint(weights / scales).astype(np.int8, order="C"))
    return ops.multiply(ops.convert(narrow, np.float32), scales)


def _replace(old: Any, new: Any) -> None:
    new.set_friendly_name(old.get_friendly_name())
    old.output(0).replace(new.output(0))


def _columns(product: Any) -> Array:
    """Each row of this holds the weights of one output."""
    values: Array = _constant_factor(product).get_data().astype(np.float32)
    return values if product.get_attributes()["transpose_b"] else values.T


def _constant_factor(operation: Any) -> Any:
    """The matrix that it multiplies by, which an IR often stores as FP16."""
    if operation.get_type_name() != "MatMul" or operation.get_attributes()["transpose_a"]:
        return None
    source = operation.input_value(1).get_node()
    source = source.input_value(0).get_node() if source.get_type_name() == "Convert" else source
    if source.get_type_name() != "Constant" or operation.get_output_element_type(0) != ov.Type.f32:
        return None
    is_large = len(shape := source.get_output_shape(0)) == 2 and min(shape) >= _NARROWEST_MATRIX
    return source if is_large and source.get_element_type() in (ov.Type.f32, ov.Type.f16) else None


def _is_normalised(node: Any) -> bool:
    """A normalisation is mostly followed by a factor and a bias of its own."""
    while node.get_type_name() in ("Add", "Multiply"):
        sources = [each.get_node() for each in node.input_values()]
        computed = [each for each in sources if each.get_type_name() not in ("Constant", "Convert")]
        if len(computed) != 1:
            return False
        node = computed[0]
    return bool(node.get_type_name() == "MVN")
