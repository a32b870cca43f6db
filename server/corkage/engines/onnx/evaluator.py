"""Runs an ONNX file with `onnx.reference`, the standard's own evaluator. It is slow, but knows every operator."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from corkage.engines.failures import plain_message
from corkage.engines.files import private_copy
from corkage.engines.onnx.model import as_text
from corkage.engines.onnx.model_info import OnnxModelInfo
from corkage.engines.operators import is_random, scale_sharer
from corkage.engines.own_library import OwnLibraryModel, RunArrays
from corkage.errors import InvalidRequest, LoadError
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


class EvaluatedModel(OwnLibraryModel):
    platform, backend, version = "onnx.reference", "onnx.reference", onnx.__version__

    def __init__(self, path: Path, onnx_info: OnnxModelInfo) -> None:
        super().__init__(path, onnx_info.inputs, onnx_info.outputs)
        for port in (*self.inputs, *self.outputs):
            if port.datatype not in NUMPY_TYPES and port.datatype != "BYTES":
                raise LoadError(f"onnx.reference cannot exchange {port.name!r}, whose datatype is {port.datatype}")
        self.rt_info, self.rounding_type = onnx_info.rt_info, onnx_info.weights_type
        self.precision = "FP64" if onnx_info.uses_fp64 else "FP32"
        self.is_random, self.scale_sharer = is_random(onnx_info.operators), scale_sharer(onnx_info.operators)
        self._input_names = [port.name for port in onnx_info.inputs]
        try:
            with private_copy(path, onnx_info.external_files) as private:
                if onnx_info.rewritten:
                    private.write_bytes(onnx_info.rewritten)
                self._model = onnx.load(private)
            # NumPy would broadcast and convert its way to some answer for a graph that is not valid.
            onnx.shape_inference.infer_shapes(self._model, check_type=True)
            ReferenceEvaluator(self._model)
        except Exception as error:  # It has no exception class of its own.
            raise LoadError(f"onnx.reference cannot load the model: {plain_message(error)}") from None

    def _as_array(self, tensor: Tensor) -> Array:
        return as_text(tensor) if tensor.datatype == "BYTES" else tensor.array

    def _new_runner(self) -> RunArrays:
        evaluator: Any = ReferenceEvaluator(self._model)

        def run(arrays: list[Array]) -> list[Array]:
            with np.errstate(all="ignore", divide="call", call=_refuse_division):
                return list(evaluator.run(None, dict(zip(self._input_names, arrays, strict=True))))

        return run


def _refuse_division(*_: object) -> None:
    """NumPy answers an integer division by zero with 0, and reports it just as it does a float's."""
    raise InvalidRequest("The model cannot run on these inputs - it divides by zero")
