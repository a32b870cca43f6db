"""What a model is compared with: its format's own engine, or else the plain model on OpenVINO's CPU in FP32."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from corkage.config.kind_settings import TensorSettings
from corkage.devices.targets import CPU
from corkage.engines.interface import EngineOptions, ReshapableModel
from corkage.engines.onnx.model_info import OnnxModelInfo, without_declared_sizes
from corkage.engines.selection import Engine, EngineSelection, compile_model, reference_engines
from corkage.errors import InvalidRequest, LoadError
from corkage.servables.inputs import check_frame
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor
from corkage.verification.processing import layout_change, model_input, rearranged
from corkage.verification.rounding import DIRECTIONS
from corkage_client.wire.datatypes import NUMPY_TYPES

_EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
_WITHOUT_TENSORFLOW = (
    "only OpenVINO has run it (TensorFlow checks it if the extra tensorflow is installed, and the file is local or has "
    "trust_remote_code)"
)


class Reference:
    """Runs the model in the most trusted way, with its layouts and preprocessing done in NumPy."""

    def __init__(
        self, path: Path, onnx_info: OnnxModelInfo | None, settings: TensorSettings, options: EngineOptions
    ) -> None:
        """Raises LoadError if every engine refuses the model."""
        self._settings, is_reshaped = settings, bool(settings.shape or settings.batch_size)
        if onnx_info and is_reshaped:
            onnx_info = replace(onnx_info, rewritten=without_declared_sizes(path, onnx_info))
        plain = TensorSettings.model_validate(
            {"name": settings.name, "plugin_config": _EXACT, "shape": "auto" if is_reshaped else None}
        )
        options = EngineOptions(
            extension=options.extension, cores=options.cores, is_reference=True, is_adapted=settings.adapts_inputs
        )
        engines = reference_engines(path, settings)
        # This says why the reference is OpenVINO itself, if it is.
        self.lack = _WITHOUT_TENSORFLOW if path.suffix.lower() == ".pb" else "no other engine reads this format"
        for engine in (*engines, Engine.OPENVINO):
            try:
                self.model = compile_model(path, plain, EngineSelection(engine, "", onnx_info, (), CPU), options)
                break
            except LoadError as error:
                if engine is Engine.OPENVINO:
                    raise
                self.lack = f"no other engine takes the model ({error})"
        self._engine, self._can_reshape = engine, is_reshaped and engine is Engine.OPENVINO
        self._slot = self.model.new_slot()

    def __str__(self) -> str:
        return self._engine.value if self.is_independent else "the plain model on the CPU in FP32"

    @property
    def is_independent(self) -> bool:
        return self._engine is not Engine.OPENVINO

    @property
    def is_free_to_serve(self) -> bool:
        """onnx.reference is so slow that it serves only a model which is known to go wrong elsewhere."""
        return self._engine not in (Engine.OPENVINO, Engine.EVALUATOR)

    def answer(self, inputs: Sequence[Tensor], outputs: Ports) -> list[Tensor]:
        """The reference's answer, or a CorkageError if it refuses the inputs.

        The inputs and the answer are as a client sees them. `outputs` are the served model's ports.
        """
        ports, fed, slot = self.model.inputs, self.model_inputs(inputs), self._slot
        if self._can_reshape and not all(port.shape.accepts(fed[port.index].shape) for port in ports):
            slot = cast(ReshapableModel, self.model).with_shapes({each.name: each.shape for each in fed}).new_slot()
        answer = slot(fed)
        return [self._for_client(answer[self._own_output(port).index], port) for port in outputs]

    @property
    def can_round_otherwise(self) -> bool:
        """Other engines do their work on threads of their own."""
        return bool(DIRECTIONS) and self._engine is Engine.CPU_PROVIDER

    def _own_output(self, served: Port) -> Port:
        """Engines list a model's outputs in different orders."""
        found = (self.model.outputs.find(name) for name in (served.name, *sorted(served.aliases)))
        if not (port := next(filter(None, found), None)):
            raise InvalidRequest(f"it has no output {served.name!r}")
        return port

    def model_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the unmodified model is fed for a client's inputs, in the order of its ports."""
        ports = self.model.inputs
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
        if client == model or tensor.datatype not in NUMPY_TYPES or self.model.inputs.find(port.name):
            return tensor.renamed(port.name)
        return Tensor.wrap(port.name, tensor.datatype, rearranged(tensor.array, model, client))
