"""Makes every logit of a language model positive, which changes none of its probabilities.

openvino-genai subtracts a frequency or presence penalty only from a positive logit, and adds it to a negative one.
Every model has negative logits. A repetition penalty divides a logit, so that one is right only without the shift.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from xml.etree import ElementTree

from corkage.engines.files import VISION_MODEL

# GPT-2's logits go down to about -350. A larger shift would round the logits in FP32 by more than 3e-5.
_SHIFT = "512"


@contextmanager
def with_shifted_logits(folder: Path) -> Iterator[Path | None]:
    """Yields a folder that lasts for the block, or None for a model whose logits cannot be shifted."""
    graph_file = folder / VISION_MODEL if (folder / VISION_MODEL).exists() else folder / "openvino_model.xml"
    if not graph_file.is_file() or not _shift((graph := ElementTree.parse(graph_file)).getroot()):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="corkage-") as view:
        for entry in set(folder.iterdir()) - {graph_file}:
            Path(view, entry.name).symlink_to(entry.absolute())
        graph.write(Path(view, graph_file.name), "utf-8")
        yield Path(view)


def _shift(graph: ElementTree.Element) -> bool:
    """It edits the XML, since OpenVINO would write all the weights again."""
    layers, edges = graph.find("layers"), graph.find("edges")
    if layers is None or edges is None:
        return False
    results = {layer.get("id") for layer in layers if layer.get("type") == "Result"}
    # The library leaves out the logits of a prompt's earlier tokens only if at most one Add follows their product.
    logits = {
        (layer.get("id"), port.get("id")): port
        for layer in layers.iterfind("layer[@type='MatMul']")
        for port in layer.iterfind("output/port")
        if "logits" in port.get("names", "").split(",")
    }
    for edge in edges:
        source = edge.attrib["from-layer"], edge.attrib["from-port"]
        if edge.get("to-layer") in results and (port := logits.get(source)) is not None:
            names = port.attrib.pop("names")
            # A constant would need a place in the file of weights, while a Clamp has its bounds in the XML.
            constant = _append(layers, edges, "Clamp", [source], port, min=_SHIFT, max=_SHIFT)
            shifted = _append(layers, edges, "Add", [source, constant], port)
            layers[-1].findall("output/port")[0].set("names", names)
            edge.attrib |= {"from-layer": shifted[0], "from-port": shifted[1]}
            return True
    return False


def _append(
    layers: ElementTree.Element,
    edges: ElementTree.Element,
    kind: str,
    sources: list[tuple[str, str]],
    like: ElementTree.Element,
    **attributes: str,
) -> tuple[str, str]:
    """Adds a layer whose ports are all like the given one, and returns the ids of the layer and of its output."""
    number = str(max(int(layer.attrib["id"]) for layer in layers) + 1)
    layer = ElementTree.SubElement(layers, "layer", id=number, name=f"shift/{kind}", type=kind, version="opset1")
    ElementTree.SubElement(layer, "data", attributes)
    inputs, outputs = ElementTree.SubElement(layer, "input"), ElementTree.SubElement(layer, "output")
    for index, ports in enumerate([inputs] * len(sources) + [outputs]):
        ports.append(deepcopy(like))
        ports[-1].set("id", str(index))
    for index, (source, port) in enumerate(sources):
        ends = {"from-layer": source, "from-port": port, "to-layer": number, "to-port": str(index)}
        ElementTree.SubElement(edges, "edge", ends)
    return number, str(len(sources))
