"""Ranks the ways to run a model. The order depends only on the model, its settings and what this machine has."""

from dataclasses import replace
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from corkage.config.kind_settings import TensorSettings
from corkage.devices.targets import CPU, Target, family
from corkage.engines.files import is_foreign
from corkage.engines.interface import CompiledModel, EngineOptions
from corkage.engines.inventory import find_target
from corkage.engines.onnx import providers
from corkage.engines.onnx.model import OnnxRuntimeModel
from corkage.engines.onnx.model_info import OnnxModelInfo, with_open_output_rows
from corkage.engines.openvino.model import OpenVinoModel
from corkage.engines.rungs import Rung
from corkage.errors import LoadError

# Below this size, OpenVINO's fixed cost for each call makes it the slower engine. See bench/engines.py.
SMALL_MODEL_BYTES = 2**24
# Below this size, a run gains nothing from a second thread.
_TINY_MODEL_BYTES = 2**20
ML_OPERATORS = "ai.onnx.ml operators"
_IS_SMALL = "the model is small, so ONNX Runtime is faster"


class Engine(Enum):
    OPENVINO = "OpenVINO"
    CPU_PROVIDER = "ONNX Runtime's CPU provider"
    CUDA_PROVIDER = "ONNX Runtime's CUDA provider"
    OPENVINO_PROVIDER = "ONNX Runtime's OpenVINO provider"
    EVALUATOR = "onnx.reference"
    LITERT = "LiteRT"
    TENSORFLOW = "TensorFlow"


class EngineSelection(NamedTuple):
    """One way to run a model."""

    engine: Engine
    reason: str
    # This is None unless the file is ONNX.
    onnx_info: OnnxModelInfo | None
    # These are the format's own engines, the most trusted first.
    references: tuple[Engine, ...]
    target: Target
    # If so, a reference is free to take over when this engine has a hazard or cannot be compared with it.
    may_decline: bool = False
    # If so, it computes in FP32 although --fast_precision would allow less.
    in_fp32: bool = False
    # Only a stated accuracy leads to these.
    rung: Rung | None = None
    quantized_copy: Path | None = None
    fast_decode: bool = False

    @property
    def is_reference(self) -> bool:
        return self.engine in self.references

    def __str__(self) -> str:
        where = "" if self.is_reference else f" on {self.target}"
        return f"{self.engine.value}{where}{' in FP32' * self.in_fp32}"


def reference_engines(path: Path, settings: TensorSettings) -> tuple[Engine, ...]:
    match path.suffix.lower():
        case ".onnx":
            return Engine.CPU_PROVIDER, Engine.EVALUATOR
        case ".tflite":
            return (Engine.LITERT,)
        # A TensorFlow graph can read and write files, so TensorFlow runs only one that is trusted as code is.
        case ".pb" if find_spec("tensorflow") and (settings.trust_remote_code or not is_foreign(settings.base_path)):
            return (Engine.TENSORFLOW,)
    return ()


def rank_engines(path: Path, onnx_info: OnnxModelInfo | None, settings: TensorSettings) -> list[EngineSelection]:
    """The first way that loads the model and can be trusted with it serves. Each keeps to what the settings fix."""
    target, references = find_target(settings.target_device), reference_engines(path, settings)
    way = partial(EngineSelection, onnx_info=onnx_info, references=references, target=target)
    needs_openvino = settings.reshaping_settings + providers.without_equal(settings.plugin_config.for_device("CPU"))

    if settings.backend == "onnxruntime" or target.is_cuda:
        _require_onnxruntime_fits(path, onnx_info, settings, target)
        if target.is_cuda:
            return [way(Engine.CUDA_PROVIDER, "the device is CUDA")]
        if not settings.target_device and not needs_openvino:
            return [way(Engine.CPU_PROVIDER, "backend is set", target=CPU)]
        # The provider hides its graph, so no alarm can be added to it. Both stand-ins keep to the device.
        stand_in = Engine.CPU_PROVIDER if target == CPU and not needs_openvino else Engine.OPENVINO
        return [way(Engine.OPENVINO_PROVIDER, "backend is set", may_decline=True), way(stand_in, "")]

    openvino = way(Engine.OPENVINO, "backend is set" if settings.backend == "openvino" else f"the device is {target}")
    on_device = [] if target == CPU else [openvino]
    if settings.target_device and "CPU" not in target.devices:
        return on_device
    if on_device:
        # A property for a device that is passed over is then no mistake.
        openvino = openvino._replace(target=replace(CPU, absent=(*target.absent, *target.devices)))
    if settings.backend == "openvino":
        return [*on_device, openvino]
    if needs_openvino:
        return [*on_device, openvino._replace(reason=f"{needs_openvino[0]} needs OpenVINO")]
    return on_device + _rank_on_cpu(openvino)


def _rank_on_cpu(openvino: EngineSelection) -> list[EngineSelection]:
    own = [openvino._replace(engine=engine) for engine in openvino.references]
    if not (onnx_info := openvino.onnx_info):
        reason = "the file is not ONNX"
    elif inexact := _beyond_openvino(onnx_info):
        reason = f"the model has {inexact}, which OpenVINO refuses or does not keep exact"
        return [own[0]._replace(reason=reason), *([] if inexact == ML_OPERATORS else [openvino]), *own[1:]]
    elif any(port.datatype == "BYTES" for port in onnx_info.inputs):
        reason = "only OpenVINO takes strings that are not UTF-8"
    elif _is_below(onnx_info, SMALL_MODEL_BYTES):
        return [own[0]._replace(reason=_IS_SMALL), openvino, *own[1:]]
    else:
        reason = "the model is not small"
    first = openvino._replace(reason=reason, may_decline=bool(own))
    return [first, *own[:1], openvino, *own[1:]] if own else [first]


def way_for_rungs(safe: EngineSelection) -> EngineSelection | None:
    """Only OpenVINO has quicker precisions. It gets no model that was kept from it for another reason than speed."""
    if safe.reason == _IS_SMALL:
        return safe._replace(engine=Engine.OPENVINO, reason="it is quicker at the stated accuracy", may_decline=True)
    is_plain = safe.engine is Engine.OPENVINO and not safe.target.virtual
    return safe if is_plain and family(safe.target.devices[0]) in ("CPU", "GPU") else None


def compile_model(
    path: Path, settings: TensorSettings, selection: EngineSelection, options: EngineOptions
) -> CompiledModel:
    engine, target, onnx_info = selection.engine, selection.target, selection.onnx_info
    may_round = options.fast_precision and not (selection.in_fp32 or settings.accuracy)
    options = replace(options, fast_precision=may_round, rung=selection.rung, quantized_copy=selection.quantized_copy)
    if engine is Engine.OPENVINO:
        # A hazard is no reason to go to LiteRT or TensorFlow, which are slower and refuse much the same.
        may_decline = selection.may_decline and onnx_info is not None
        return OpenVinoModel(path, onnx_info, settings, target, options, may_decline=may_decline)
    # Each of these libraries is imported only for a model that needs it.
    if engine is Engine.LITERT:
        from corkage.engines.litert.model import LiteRtModel

        return LiteRtModel(path, options)
    if engine is Engine.TENSORFLOW:
        from corkage.engines.tensorflow_files import TensorFlowModel

        return TensorFlowModel(path, options, is_adapted=options.is_adapted or settings.adapts_inputs)
    assert onnx_info
    if settings.dynamic_batching:
        onnx_info = with_open_output_rows(path, onnx_info)
    if engine is Engine.EVALUATOR:
        from corkage.engines.onnx.evaluator import EvaluatedModel

        return EvaluatedModel(path, onnx_info)
    properties = settings.plugin_config.for_device(target.devices[0] if target.is_cuda else "CPU")
    if engine is Engine.CUDA_PROVIDER:
        provider = providers.cuda_provider(target, properties, fast_precision=options.fast_precision)
    elif engine is Engine.OPENVINO_PROVIDER:
        provider = providers.openvino_provider(path, onnx_info, settings, target, options)
    elif options.is_reference:
        provider = providers.reference_provider(options.cores)
    else:
        provider = providers.cpu_provider(properties, options.cores, is_tiny=_is_below(onnx_info, _TINY_MODEL_BYTES))
    return OnnxRuntimeModel(path, onnx_info, provider)


def _is_below(onnx_info: OnnxModelInfo, limit: int) -> bool:
    """A convolution's work grows with its input, however few its weights."""
    return onnx_info.total_bytes < limit and not any("Conv" in name for name in onnx_info.operators)


def _beyond_openvino(onnx_info: OnnxModelInfo) -> str | None:
    if "ai.onnx.ml" in onnx_info.domains:
        return ML_OPERATORS
    if onnx_info.uses_fp64:
        return "FP64"
    wide = [port.datatype for port in onnx_info.outputs if port.datatype in ("INT64", "UINT64", "UINT32")]
    return f"{wide[0]} outputs" if wide else None


def _require_onnxruntime_fits(
    path: Path, onnx_info: OnnxModelInfo | None, settings: TensorSettings, target: Target
) -> None:
    if target.is_cuda and settings.backend == "openvino":
        raise LoadError("CUDA is not an OpenVINO device; leave backend out")
    if onnx_info is None:
        raise LoadError(f"ONNX Runtime reads only .onnx files, not {path.name}")
    if settings.reshaping_settings:
        raise LoadError(f"ONNX Runtime cannot apply {', '.join(settings.reshaping_settings)}; only OpenVINO can")
