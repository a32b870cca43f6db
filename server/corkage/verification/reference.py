"""What a model is compared with: ONNX Runtime's CPU provider, or else the plain model on OpenVINO's CPU in FP32."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import CPU
from corkage.engines.interface import CompiledModel, EngineOptions, ReshapableModel
from corkage.engines.onnx.model import OnnxRuntimeModel
from corkage.engines.onnx.model_info import OnnxModelInfo, without_declared_sizes
from corkage.engines.onnx.providers import reference_provider
from corkage.engines.openvino.model import OpenVinoModel
from corkage.errors import InvalidRequest
from corkage.servables.inputs import check_frame
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor
from corkage.verification.processing import layout_change, model_input, rearranged
from corkage_client.wire.datatypes import NUMPY_TYPES

ONNX_RUNTIME = "ONNX Runtime's CPU provider"
PLAIN_OPENVINO = "the plain model on the CPU in FP32"
_EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}


def reference_name(onnx_info: OnnxModelInfo | None) -> str:
    return ONNX_RUNTIME if onnx_info else PLAIN_OPENVINO


class Reference:
    """Runs the model in the most trusted way, with its layouts and preprocessing done in NumPy."""

    def __init__(
        self, path: Path, onnx_info: OnnxModelInfo | None, settings: ModelSettings, options: EngineOptions
    ) -> None:
        """Raises LoadError if the reference's engine refuses the model."""
        self._settings = settings
        is_reshaped = bool(settings.shape or settings.batch_size)
        self._can_reshape = is_reshaped and not onnx_info
        self._model: CompiledModel
        if onnx_info:
            opened = replace(onnx_info, rewritten=without_declared_sizes(path, onnx_info)) if is_reshaped else onnx_info
            self._model = OnnxRuntimeModel(path, opened, reference_provider(options.cores))
        else:
            given = {"name": settings.name, "plugin_config": _EXACT, "shape": "auto" if is_reshaped else None}
            plain = ModelSettings.model_validate(given)
            self._model = OpenVinoModel(
                path,
                None,
                plain,
                CPU,
                EngineOptions(extension=options.extension, cores=options.cores, is_adapted=settings.adapts_inputs),
            )
        self._slot = self._model.new_slot()

    def answer(self, inputs: Sequence[Tensor], outputs: Ports) -> list[Tensor]:
        """The reference's answer, or a CorkageError if it refuses the inputs.

        The inputs and the answer are as a client sees them. `outputs` are the served model's ports.
        """
        ports, fed, slot = self._model.inputs, self.model_inputs(inputs), self._slot
        if self._can_reshape and not all(port.shape.accepts(fed[port.index].shape) for port in ports):
            slot = cast(ReshapableModel, self._model).with_shapes({each.name: each.shape for each in fed}).new_slot()
        return [self._for_client(tensor, port) for tensor, port in zip(slot(fed), outputs, strict=True)]

    def model_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the unmodified model is fed for a client's inputs, in the order of its ports."""
        ports = self._model.inputs
        by_name = {tensor.name: [tensor] for tensor in inputs} if len(ports) > 1 else {p.name: [*inputs] for p in ports}
        if missing := [port.name for port in ports if port.name not in by_name]:
            raise InvalidRequest(f"it also needs {missing[0]!r}")
        return [self._processed(by_name[port.name], port) for port in ports]

    def _processed(self, planes: list[Tensor], port: Port) -> Tensor:
        settings = self._settings
        if not settings.reshaping_settings or port.datatype not in NUMPY_TYPES:
            return planes[0]
        if planes[0].datatype not in NUMPY_TYPES:
            raise InvalidRequest(f"it cannot unpack {planes[0].datatype}")
        check_frame(planes, settings)
        return Tensor.wrap(port.name, port.datatype, model_input([each.array for each in planes], port, settings))

    def _for_client(self, tensor: Tensor, port: Port) -> Tensor:
        client, model = layout_change(self._settings, port, is_input=False)
        # Where an input and an output share a name, the layout is the input's.
        if client == model or tensor.datatype not in NUMPY_TYPES or self._model.inputs.find(port.name):
            return tensor.renamed(port.name)
        return Tensor.wrap(port.name, tensor.datatype, rearranged(tensor.array, model, client))
