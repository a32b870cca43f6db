"""Ranks the engines for a model. The order depends only on the model, its settings, the devices and the cores."""

from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import CPU, Target
from corkage.engines.interface import CompiledModel, EngineOptions
from corkage.engines.inventory import find_target
from corkage.engines.onnx import providers
from corkage.engines.onnx.model import OnnxRuntimeModel
from corkage.engines.onnx.model_info import OnnxModelInfo, with_open_output_rows
from corkage.engines.openvino.model import OpenVinoModel
from corkage.errors import LoadError

# Below this size, OpenVINO's fixed cost per call makes it several times slower. See bench/engines.py.
SMALL_MODEL_BYTES = 2**20
# On one core, OpenVINO also has to hop to a thread of its own, which costs it the lead up to about here.
_SMALL_ON_ONE_CORE_BYTES = 2**24
ML_OPERATORS = "ai.onnx.ml operators"


class Engine(Enum):
    OPENVINO = auto()
    # The others are ONNX Runtime's providers.
    CPU_PROVIDER = auto()
    CUDA_PROVIDER = auto()
    OPENVINO_PROVIDER = auto()


class EngineSelection(NamedTuple):
    engine: Engine
    reason: str
    # This is None unless the file is ONNX.
    onnx_info: OnnxModelInfo | None
    # If so, the next engine takes over when this one has a hazard or gives other answers than the reference.
    may_decline: bool = False


def rank_engines(
    path: Path, onnx_info: OnnxModelInfo | None, settings: ModelSettings, cores: int
) -> list[EngineSelection]:
    """The first engine that loads the model and does not decline it serves. The others are fallbacks."""
    target = find_target(settings.target_device)
    openvino = partial(EngineSelection, Engine.OPENVINO, onnx_info=onnx_info)
    onnxruntime = partial(EngineSelection, Engine.CPU_PROVIDER, onnx_info=onnx_info)
    properties = settings.plugin_config.for_device("CPU")
    needs_openvino = settings.reshaping_settings + providers.without_equal(properties)

    if settings.backend == "onnxruntime" or target.is_cuda:
        _require_onnxruntime_fits(path, onnx_info, settings, target)
        if target.is_cuda:
            return [EngineSelection(Engine.CUDA_PROVIDER, "the device is CUDA", onnx_info)]
        if not settings.target_device and not needs_openvino:
            return [onnxruntime("backend is set")]
        # The provider hides its graph, so no alarm can be added to it. Both stand-ins keep to the device.
        stand_in = onnxruntime if target == CPU and not needs_openvino else openvino
        return [EngineSelection(Engine.OPENVINO_PROVIDER, "backend is set", onnx_info, may_decline=True), stand_in("")]

    if settings.backend == "openvino":
        return [openvino("backend is set")]
    if onnx_info is None:
        return [openvino("the file is not ONNX")]
    if target != CPU:
        return [openvino(f"the device is {target}")]
    if needs_openvino:
        return [openvino(f"{needs_openvino[0]} needs OpenVINO")]
    if inexact := _beyond_openvino(onnx_info):
        return [onnxruntime(f"the model has {inexact}, which OpenVINO refuses or does not keep exact")]
    if any(port.datatype == "BYTES" for port in onnx_info.inputs):
        reason = "only OpenVINO takes strings that are not UTF-8"
    elif _is_small(onnx_info, cores):
        return [onnxruntime("the model is small, so ONNX Runtime is faster"), openvino("")]
    else:
        reason = "the model is not small"
    return [openvino(reason, may_decline=True), onnxruntime(""), openvino("")]


def compile_model(
    path: Path, settings: ModelSettings, selection: EngineSelection, options: EngineOptions
) -> CompiledModel:
    target, onnx_info = find_target(settings.target_device), selection.onnx_info
    if selection.engine is Engine.OPENVINO:
        return OpenVinoModel(path, onnx_info, settings, target, options, may_decline=selection.may_decline)
    assert onnx_info
    if settings.dynamic_batching:
        onnx_info = with_open_output_rows(path, onnx_info)
    properties = settings.plugin_config.for_device(target.devices[0] if target.is_cuda else "CPU")
    if selection.engine is Engine.CUDA_PROVIDER:
        provider = providers.cuda_provider(target, properties)
    elif selection.engine is Engine.OPENVINO_PROVIDER:
        provider = providers.openvino_provider(path, onnx_info, settings, target, options)
    else:
        provider = providers.cpu_provider(properties, options.cores, is_small=_is_small(onnx_info, options.cores))
    return OnnxRuntimeModel(path, onnx_info, provider)


def _is_small(onnx_info: OnnxModelInfo, cores: int) -> bool:
    """A convolution's work grows with its input, however few its weights."""
    limit = SMALL_MODEL_BYTES if cores > 1 else _SMALL_ON_ONE_CORE_BYTES
    return onnx_info.total_bytes < limit and not any("Conv" in name for name in onnx_info.operators)


def _beyond_openvino(onnx_info: OnnxModelInfo) -> str | None:
    if "ai.onnx.ml" in onnx_info.domains:
        return ML_OPERATORS
    if onnx_info.uses_fp64:
        return "FP64"
    wide = [port.datatype for port in onnx_info.outputs if port.datatype in ("INT64", "UINT64", "UINT32")]
    return f"{wide[0]} outputs" if wide else None


def _require_onnxruntime_fits(
    path: Path, onnx_info: OnnxModelInfo | None, settings: ModelSettings, target: Target
) -> None:
    if target.is_cuda and settings.backend == "openvino":
        raise LoadError("CUDA is not an OpenVINO device; leave backend out")
    if onnx_info is None:
        raise LoadError(f"ONNX Runtime reads only .onnx files, not {path.name}")
    if settings.reshaping_settings:
        raise LoadError(f"ONNX Runtime cannot apply {', '.join(settings.reshaping_settings)}; only OpenVINO can")
