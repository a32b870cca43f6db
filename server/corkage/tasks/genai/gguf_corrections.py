"""Puts right what openvino-genai gets wrong in the IR that it builds from a GGUF file.

It derives the frequencies of the rotary positions from `rope.freq_base` alone, and it rounds the offset of each block
of 4-bit weights to a whole step, which doubles their error.
"""

from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from corkage_client.wire.datatypes import Array

TYPES_WITH_OFFSETS = ("Q4_1", "Q4_K")
_LARGEST_ZERO_POINT = 2**12


class WeightsWithOffsets(NamedTuple):
    name: str
    kind: str
    # The weights lie in this part of the model, from this byte on, in rows of bytes.
    part: str
    start: int
    shape: tuple[int, int]
    # The library puts the even rows of each head before the odd ones. This is 0 for a matrix that it leaves alone.
    reordered_head_size: int


class Corrections(NamedTuple):
    # This is empty if the library's own frequencies are right.
    frequencies: list[float]
    weights: list[WeightsWithOffsets]


def correct(graph_file: Path, corrections: Corrections) -> None:
    """The parts of the GGUF model lie beside the graph. Raises RuntimeError if the graph is not as expected."""
    graph = _Graph(graph_file)
    if corrections.frequencies:
        _replace_frequencies(graph, np.array(corrections.frequencies, "<f4"))
    if corrections.weights:
        _replace_zero_points(graph, corrections.weights, graph_file.parent)
    graph.tree.write(graph_file)


class _Graph:
    """It edits the XML and appends to the weights, since saving the model anew would need room for them twice."""

    def __init__(self, file: Path) -> None:
        self.tree, self._weights = ElementTree.parse(file), file.with_suffix(".bin")
        layers = {layer.get("id"): layer for layer in self.tree.iterfind("layers/layer")}
        self._sources = {
            (edge.get("to-layer"), edge.get("to-port")): layers[edge.get("from-layer")]
            for edge in self.tree.iterfind("edges/edge")
        }

    def source(self, layer: ElementTree.Element, port: int) -> ElementTree.Element:
        return self._sources[layer.get("id"), str(port)]

    def read(self, constant: ElementTree.Element) -> Array:
        data = constant.findall("data")[0].attrib
        return np.fromfile(self._weights, np.uint8, int(data["size"]), offset=int(data["offset"]))

    def write(self, constant: ElementTree.Element, values: Array) -> None:
        bits = 8 * values.itemsize
        with self._weights.open("ab") as weights:
            place = {"element_type": f"f{bits}", "offset": str(weights.tell()), "size": str(values.nbytes)}
            weights.write(values.tobytes())
        constant.findall("data")[0].attrib.update(place)
        constant.findall("output/port")[0].set("precision", f"FP{bits}")


def _replace_frequencies(graph: _Graph, frequencies: Array) -> None:
    # No other constant has three axes with all its values on the second.
    constants = graph.tree.findall(f"layers/layer[@type='Const']/data[@shape='1, {len(frequencies)}, 1']/..")
    if len(constants) != 1:
        raise RuntimeError(f"{len(constants)} constants could be the frequencies of its positions")
    graph.write(constants[0], frequencies)


def _replace_zero_points(graph: _Graph, weights: list[WeightsWithOffsets], folder: Path) -> None:
    """The graph computes (steps - zero point) * scale. Nothing has a name, so a matrix is told by its scales."""
    constants: dict[bytes, list[tuple[ElementTree.Element, ElementTree.Element]]] = {}
    for product in graph.tree.iterfind("layers/layer[@type='Multiply']"):
        difference, of_scales = graph.source(product, 0), graph.source(product, 1)
        if (difference.get("type"), of_scales.get("type")) == ("Subtract", "Const"):
            of_zero_points = graph.source(graph.source(difference, 1), 0)
            constants.setdefault(sha256(graph.read(of_scales).data).digest(), []).append((of_scales, of_zero_points))
    for each in weights:
        scales, offsets = _scales_and_offsets(each, folder)
        if not (found := constants.get(sha256(scales.tobytes()).digest())):
            raise RuntimeError(f"no constant has the scales of {each.name}")
        of_scales, of_zero_points = found.pop()
        # A block of equal weights has no scale, so it gets one that is too small for its steps to matter.
        least = (np.abs(offsets) / _LARGEST_ZERO_POINT).astype("<f2")
        if (is_flat := (np.abs(scales) <= least) & (offsets != 0)).any():
            scales = np.where(is_flat, np.maximum(least, np.finfo("f2").smallest_subnormal), scales)
            graph.write(of_scales, scales)
        graph.write(of_zero_points, (-offsets / np.where(scales == 0, 1, scales)).astype("<f2"))


def _scales_and_offsets(weights: WeightsWithOffsets, folder: Path) -> tuple[Array, Array]:
    """There is one of each for 32 weights, which are offset + steps * scale."""
    rows = np.memmap(folder / weights.part, np.uint8, "r", weights.start, weights.shape)
    blocks = rows.reshape(-1, 20 if weights.kind == "Q4_1" else 144)
    scales, offsets = np.hsplit(np.array(blocks[:, :4]).view("<f2").astype("f4"), 2)
    if weights.kind == "Q4_K":
        # Twelve bytes hold eight factors of six bits for each of the two. The last four of each are spread out.
        of_scales, of_offsets, rest = np.hsplit(np.array(blocks[:, 4:16]), 3)
        scales = scales * np.hstack([of_scales & 63, of_scales >> 6 << 4 | rest & 15])
        offsets = -offsets * np.hstack([of_offsets & 63, of_offsets >> 6 << 4 | rest >> 4])
    order = np.arange(len(rows))
    if weights.reordered_head_size:
        order = order.reshape(-1, weights.reordered_head_size // 2, 2).swapaxes(1, 2).ravel()
    return scales.reshape(len(rows), -1)[order].astype("<f2"), offsets.reshape(len(rows), -1)[order]
