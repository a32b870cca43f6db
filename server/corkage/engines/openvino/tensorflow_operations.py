"""Mends or refuses the operations that OpenVINO's TensorFlow front end gets wrong.

tests/e2e/models/test_keras_models.py finds them, by running Keras's layers and TensorFlow's operations against it.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from openvino import opset15 as ops
from openvino.utils import replace_node

from corkage.engines.files import SAVED_MODEL
from corkage.engines.openvino.core import core
from corkage.engines.openvino.hazards.graph import OperationGraph
from corkage.engines.signatures import messages
from corkage.errors import Declined

INSTALL_TENSORFLOW = 'TensorFlow can run such a model; in Corkage\'s clone, run: pip install ".[tensorflow]"'


def prepare_front_end(path: Path) -> None:
    """Raises Declined for a file with an operation that cannot be mended."""
    _replace_conversions()
    if b"MaxPool" in (content := path.read_bytes()) and any(map(_pools_channels, _nodes(path, content))):
        raise Declined(f"OpenVINO gets a MaxPool over channels wrong. {INSTALL_TENSORFLOW}")


def _nodes(path: Path, content: bytes) -> list[messages.Node]:
    try:
        if path.name == SAVED_MODEL:
            graphs = [each.graph for each in messages.SavedModel.FromString(content).meta_graphs]
        else:
            graphs = [messages.Graph.FromString(content)]
    except DecodeError:
        # OpenVINO reports the error when it reads the file.
        return []
    within = [node for graph in graphs for function in graph.library.functions for node in function.nodes]
    return within + [node for graph in graphs for node in graph.nodes]


def _pools_channels(node: messages.Node) -> bool:
    if not node.operator.startswith("MaxPool") or not (window := node.attributes["ksize"].several.integers):
        return False
    return window[1 if node.attributes["data_format"].text.startswith(b"NC") else -1] != 1


@cache
def _replace_conversions() -> None:
    from openvino.frontend.tensorflow import ConversionExtension

    for operator, convert in _CONVERSIONS.items():
        core().add_extension(ConversionExtension(operator, lambda node, convert=convert: convert(node).outputs()))


def _in_place(tensor: Any) -> Any:
    """A slice that takes everything. It keeps the front end from moving its transposes across the next operation."""
    zero = np.zeros(1, np.int32)
    return ops.strided_slice(tensor, zero, zero, zero + 1, [0], [0], ellipsis_mask=[1])


def _log_softmax(node: Any) -> Any:
    """The front end moves transposes across it, and leaves its axis as it was."""
    return _in_place(ops.log_softmax(_in_place(node.get_input(0)), -1))


def _tile(node: Any) -> Any:
    """The front end moves transposes across it, and puts its counts in the wrong order."""
    return _in_place(ops.tile(_in_place(node.get_input(0)), node.get_input(1)))


def _local_response(node: Any) -> Any:
    """The front end takes a radius of 1 for no radius."""
    size = 2 * node.get_attribute("depth_radius", 5) + 1
    alpha, beta, bias = (node.get_attribute(*each) for each in (("alpha", 1.0), ("beta", 0.5), ("bias", 1.0)))
    channels_first = ops.transpose(node.get_input(0), [0, 3, 1, 2])
    return ops.transpose(ops.lrn(channels_first, [1], alpha * size, beta, bias, size), [0, 2, 3, 1])


def _scatter(node: Any) -> Any:
    """TensorFlow adds up the values that have one index, where the front end keeps only the last."""
    indices, values, shape = map(node.get_input, range(3))
    return ops.scatter_nd_update(ops.broadcast(ops.convert_like(np.float32(0), values), shape), indices, values, "sum")


def _move_blocks(move: Callable[..., Any], node: Any) -> Any:
    """The front end moves transposes across these, even ones that take the batch axis elsewhere."""
    tensor, blocks, margins = _in_place(node.get_input(0)), node.get_input(1), node.get_input(2)
    one = np.ones(1, np.int64)
    later_axes = ops.subtract(ops.subtract(ops.shape_of(ops.shape_of(tensor)), ops.shape_of(blocks)), one)

    def for_every_axis(values: Any, otherwise: int) -> Any:
        return ops.pad(ops.convert(values, np.int64), one, later_axes, "constant", np.int64(otherwise))

    before, after = (for_every_axis(ops.gather(margins, np.int64(side), np.int64(1)), 0) for side in (0, 1))
    return _in_place(move(tensor, for_every_axis(blocks, 1), before, after))


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "LogSoftmax": _log_softmax,
    "Tile": _tile,
    "LRN": _local_response,
    "ScatterNd": _scatter,
    "SpaceToBatchND": partial(_move_blocks, ops.space_to_batch),
    "BatchToSpaceND": partial(_move_blocks, ops.batch_to_space),
}


def spell_out_quantisation(model: Any) -> None:
    """Replaces each fake quantisation of a request's values by arithmetic, since plugins move it to other levels."""
    if not any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        return
    graph = OperationGraph(model)
    for node, kind, _, outputs in graph.operations:
        if kind == "FakeQuantize" and outputs[0] in graph.from_request:
            values, low, high, lowest, highest = node.input_values()
            steps, half = (ops.convert_like(np.float32(n), values) for n in (node.get_attributes()["levels"] - 1, 0.5))
            within = ops.subtract(ops.minimum(ops.maximum(values, low), high), low)
            level = ops.floor(ops.add(ops.multiply(within, ops.divide(steps, ops.subtract(high, low))), half))
            replace_node(node, ops.add(ops.multiply(level, ops.divide(ops.subtract(highest, lowest), steps)), lowest))
