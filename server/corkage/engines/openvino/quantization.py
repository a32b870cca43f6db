"""Writes a copy of a model in static INT8."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import openvino as ov

from corkage.engines.failures import plain_message
from corkage.engines.openvino.corrections import correct
from corkage.engines.openvino.precision import weights_type
from corkage.engines.openvino.products import fix_ranges, large_products, narrow_weights, normalised_products
from corkage.engines.openvino.reading import read_model, read_signature
from corkage.errors import LoadError

# An image's patches or a recording's frames are made by this many, before a transformer takes over.
_MOST_CONVOLUTIONS = 2


def write_quantized(path: Path, external: list[str], feeds: list[list[Any]], copy: Path, *, is_adapted: bool) -> None:
    """Each feed holds an array for each input. Together they show what range each of the model's tensors has."""
    from openvino._offline_transformations import apply_moc_transformations

    model = read_model(path, external, rewritten=read_signature(path, is_adapted=is_adapted).rewritten)
    if weights_type(model) == "INT8":
        raise LoadError("the model is quantised already")
    try:
        _open_to(model, feeds)
        correct(model)
        # This is the step of `convert_model` that folds a batch normalisation into its convolution. Without it, NNCF
        # corrects no biases, and ResNet-50's answers are two fifths further off.
        apply_moc_transformations(model, cf=False)
        convolutions = sum("Convolution" in each.get_type_name() for each in model.get_ops())
        if convolutions <= _MOST_CONVOLUTIONS and (products := normalised_products(model)):
            fix_ranges(model, products, feeds)
            narrow_weights([each for each in large_products(model) if each.get_output_partial_shape(0).rank != 2])
        else:
            model = _with_nncf(model, feeds)
        ov.save_model(model, copy, compress_to_fp16=False)
    except LoadError:
        raise
    except Exception as error:  # NNCF and OpenVINO have many classes of their own.
        raise LoadError(f"the model cannot be quantised: {plain_message(error)}") from None
    if weights_type(model) != "INT8":
        raise LoadError("none of the model's operations has an INT8 form")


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
    if not find_spec("nncf"):
        raise LoadError('it needs the extra quantize for such a model: pip install ".[quantize]"')
    # It reports through OpenVINO's telemetry, which this package has turned off.
    import nncf

    nncf.disable_logging()
    model_type = nncf.ModelType.TRANSFORMER if any(map(_is_attention, model.get_ops())) else None
    return nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=model_type)


def _is_attention(operation: Any) -> bool:
    """Attention multiplies by a softmax, while a classifier only ends in one."""
    kind: str = operation.get_type_name()
    sources = [each.get_node().get_type_name() for each in operation.input_values()]
    return kind == "ScaledDotProductAttention" or (kind == "MatMul" and "Softmax" in sources)
