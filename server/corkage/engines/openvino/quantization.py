"""Writes an INT8 copy of a model with NNCF."""

from pathlib import Path
from typing import Any

import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from corkage.engines.failures import plain_message
from corkage.engines.openvino.precision import weights_type
from corkage.engines.openvino.reading import read_model
from corkage.errors import CorkageError


def write_quantized(path: Path, external: list[str], feeds: list[list[Any]], copy: Path) -> None:
    """Each feed holds an array for each input. Together they show what range each of the model's tensors has."""
    model = read_model(path, external)
    if weights_type(model) == "INT8":
        raise CorkageError(f"{path.name} is quantised already")
    try:
        _open_to(model, feeds)
        # This is the step of `convert_model` that folds a batch normalisation into its convolution. Without it, NNCF
        # corrects no biases, and ResNet-50's answers are two fifths further off.
        apply_moc_transformations(model, cf=False)
        ov.save_model(model := _with_nncf(model, feeds), copy, compress_to_fp16=False)
    except Exception as error:  # NNCF and OpenVINO have many classes of their own.
        raise CorkageError(f"cannot quantise {path.name}: {plain_message(error)}") from None
    if weights_type(model) != "INT8":
        raise CorkageError(f"cannot quantise {path.name}: none of its operations has an INT8 form")


def _open_to(model: Any, feeds: list[list[Any]]) -> None:
    """With `shape` or `batch_size` set, the samples need not have the sizes that the file declares."""
    for port, arrays in zip(model.inputs, zip(*feeds, strict=True), strict=True):
        declared = port.get_partial_shape()
        if declared.rank.is_static:
            sizes = zip(declared, zip(*(array.shape for array in arrays), strict=True), strict=True)
            opened = [
                own if all(own.compatible(ov.Dimension(n)) for n in seen) else ov.Dimension() for own, seen in sizes
            ]
            if ov.PartialShape(opened) != declared:
                model.reshape({port: ov.PartialShape(opened)})


def _with_nncf(model: Any, feeds: list[list[Any]]) -> Any:
    # It is an extra. It reports through OpenVINO's telemetry, which this package has turned off.
    import nncf

    model_type = nncf.ModelType.TRANSFORMER if any(map(_is_attention, model.get_ops())) else None
    return nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=model_type)


def _is_attention(operation: Any) -> bool:
    """Attention multiplies by a softmax, while a classifier only ends in one."""
    kind: str = operation.get_type_name()
    sources = [each.get_node().get_type_name() for each in operation.input_values()]
    return kind == "ScaledDotProductAttention" or (kind == "MatMul" and "Softmax" in sources)
