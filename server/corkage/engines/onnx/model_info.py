"""What an ONNX file says about itself, read without an engine."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from corkage.engines.onnx import messages
from corkage.engines.onnx.class_maps import flatten_class_maps, trained_labels
from corkage.engines.operators import cost_follows_shape
from corkage.errors import LoadError, UnreadableModel
from corkage.tensors.element_types import ANY_TYPE, ELEMENT_TYPES
from corkage.tensors.ports import Port
from corkage.tensors.shapes import ANY_SHAPE, PartialShape

TYPE_NUMBERS = {
    "f32": 1,
    "u8": 2,
    "i8": 3,
    "u16": 4,
    "i16": 5,
    "i32": 6,
    "i64": 7,
    "string": 8,
    "boolean": 9,
    "f16": 10,
    "f64": 11,
    "u32": 12,
    "u64": 13,
    "bf16": 16,
    "f8e4m3": 17,
    "f8e5m2": 19,
    "u4": 21,
    "i4": 22,
}
_TYPES = {number: ELEMENT_TYPES[name] for name, number in TYPE_NUMBERS.items()}
_QUANTISED = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "MatMulNBits"})


@dataclass(frozen=True)
class OnnxModelInfo:
    """The ports, operators and metadata of an ONNX file, which are known before an engine is selected."""

    inputs: list[Port]
    outputs: list[Port]
    operators: frozenset[str]
    domains: frozenset[str]
    uses_fp64: bool
    cost_follows_shape: bool
    external_files: list[str]
    total_bytes: int
    sha256: str
    rt_info: dict[str, Any]
    # These are the class names in a scikit-learn classifier's ZipMap.
    class_labels: list[str]
    # One that was exported without it still has these. See `trained_labels`.
    trained_labels: dict[int, list[str]]
    # This is FP32, unless the model holds something coarser: FP16, BF16, or INT8 for any kind of quantisation.
    weights_type: str
    # If the model had to be changed, these bytes are loaded instead of the file.
    rewritten: bytes | None


def read_onnx_info(path: Path) -> OnnxModelInfo:
    content = path.read_bytes()
    with ThreadPoolExecutor(1) as pool:
        # Hashing releases the GIL, so with a second core it runs alongside the parsing.
        digest = pool.submit(hashlib.sha256, content)
        try:
            model = messages.Model.FromString(content)
        except DecodeError:
            model = messages.Model()
    if not model.graph.outputs:
        is_pointer = content.startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer; run `git lfs pull`" if is_pointer else "cut off, or not an ONNX model"
        raise UnreadableModel(f"{path.name} ({len(content)} bytes) is {cause}")

    labels = flatten_class_maps(model)
    graph = model.graph
    nodes = list(_all_nodes([*graph.nodes, *(node for function in model.functions for node in function.nodes)]))
    attributes = [attribute for node in nodes for attribute in node.attributes]
    constants = [*graph.initializers, *(c for a in attributes for c in (a.constant, *a.graph.initializers))]
    external = {entry.value for constant in constants for entry in constant.external_data if entry.key == "location"}
    weight_files = [file for name in external if (file := path.parent / name).is_file()]

    # Old exporters list the weights among the inputs.
    weights = {constant.name for constant in graph.initializers}
    inputs = _ports([value for value in graph.inputs if value.name not in weights], graph)
    outputs = _ports(graph.outputs, graph)
    types = {constant.element_type for constant in constants} | {a.integer for a in attributes if a.name == "to"}
    return OnnxModelInfo(
        inputs=inputs,
        outputs=outputs,
        operators=frozenset(node.operator for node in nodes),
        domains=frozenset(node.domain for node in nodes),
        uses_fp64=TYPE_NUMBERS["f64"] in types or any(port.datatype == "FP64" for port in inputs + outputs),
        # A function of the model's own may have the name of a safe operator.
        cost_follows_shape=not model.functions
        and cost_follows_shape([port.name for port in inputs], [(n.operator, n.inputs, n.outputs) for n in nodes]),
        external_files=sorted(external),
        total_bytes=len(content) + sum(file.stat().st_size for file in weight_files),
        sha256=digest.result().hexdigest(),
        rt_info=_model_info(model, labels),
        class_labels=labels,
        trained_labels=trained_labels(graph),
        weights_type=_weights_type(nodes, types),
        rewritten=model.SerializeToString() if labels else None,
    )


def without_declared_sizes(path: Path, onnx_info: OnnxModelInfo) -> bytes:
    """The model without its declared sizes, so that ONNX Runtime accepts other shapes, as OpenVINO does."""
    model = messages.Model.FromString(onnx_info.rewritten or path.read_bytes())
    weights = {constant.name for constant in model.graph.initializers}
    del model.graph.intermediates[:]
    for value in (*model.graph.inputs, *model.graph.outputs):
        for dimension in () if value.name in weights else value.type.tensor.shape.dimensions:
            dimension.Clear()
    return model.SerializeToString()


def with_open_output_rows(path: Path, onnx_info: OnnxModelInfo) -> OnnxModelInfo:
    """Some exporters, as LightGBM's does, declare one row for an output that has a row for each of the input's.

    Without that declaration ONNX Runtime infers the first axis, and so still finds an output that really is fixed.
    """

    def has_fixed_rows(port: Port) -> bool:
        return bool(port.shape.dimensions) and port.shape.sizes[0] >= 0

    if any(map(has_fixed_rows, onnx_info.inputs)) or not any(map(has_fixed_rows, onnx_info.outputs)):
        return onnx_info
    model = messages.Model.FromString(onnx_info.rewritten or path.read_bytes())
    del model.graph.intermediates[:]
    for value in model.graph.outputs:
        for dimension in value.type.tensor.shape.dimensions[:1]:
            dimension.Clear()
    return replace(onnx_info, outputs=_ports(model.graph.outputs, model.graph), rewritten=model.SerializeToString())


def _weights_type(nodes: list[messages.Node], types: set[int]) -> str:
    if any(node.operator.startswith("QLinear") or node.operator in _QUANTISED for node in nodes):
        return "INT8"
    return "BF16" if TYPE_NUMBERS["bf16"] in types else "FP16" if TYPE_NUMBERS["f16"] in types else "FP32"


def _all_nodes(nodes: Iterable[messages.Node]) -> Iterator[messages.Node]:
    for node in nodes:
        yield node
        for attribute in node.attributes:
            yield from _all_nodes(attribute.graph.nodes)


def _ports(values: Iterable[messages.Value], graph: messages.Graph) -> list[Port]:
    ports = []
    for index, value in enumerate(values):
        if value.HasField("type") and not value.type.HasField("tensor"):
            raise LoadError(
                f"{value.name!r} is a sequence, a map or an optional, and KServe carries only tensors; "
                "export the model with tensors for all inputs and outputs"
            )
        tensor = value.type.tensor
        sizes = [dimension.size if dimension.HasField("size") else -1 for dimension in tensor.shape.dimensions]
        shape = PartialShape.of(sizes) if tensor.HasField("shape") else ANY_SHAPE
        consumers = tuple(sorted(node.operator for node in graph.nodes if value.name in node.inputs))
        ports.append(Port(index, value.name, _TYPES.get(tensor.element_type, ANY_TYPE), shape, consumers=consumers))
    return ports


def _model_info(model: messages.Model, labels: list[str]) -> dict[str, Any]:
    """Builds rt_info from metadata keys such as `model_info labels`, which OpenVINO's tools write into ONNX files."""
    # rt_info separates labels with spaces.
    words = " ".join(label.replace(" ", "_") for label in labels)
    rt_info: dict[str, Any] = {"model_info": {"labels": words}} if labels else {}
    for entry in sorted(model.metadata, key=lambda entry: entry.key):
        *sections, leaf = entry.key.split(" ")
        if sections[:1] == ["model_info"]:
            parent = rt_info
            for section in sections:
                if not isinstance(parent.get(section), dict):
                    parent[section] = {}
                parent = parent[section]
            parent[leaf] = entry.value
    return rt_info
