"""Chooses the engine for a model. The choice depends only on the model, its settings and the devices."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.devices.cpu_budget import engine_cores
from corkage.devices.targets import CPU, Target
from corkage.engines.files import require_weights
from corkage.engines.interface import CompiledModel, EngineOptions
from corkage.engines.inventory import find_target
from corkage.engines.onnx import providers
from corkage.engines.onnx.model import OnnxRuntimeModel
from corkage.engines.onnx.outline import Outline, read_outline
from corkage.engines.openvino.model import OpenVinoModel
from corkage.errors import LoadError

# Below this, OpenVINO's fixed cost per call makes it several times slower. See bench/engines.py.
SMALL_MODEL_BYTES = 2**20
# On one core, OpenVINO also has to hop to a thread of its own, which costs it the lead up to about here.
_SMALL_ON_ONE_CORE_BYTES = 2**24


class Choice(NamedTuple):
    model: CompiledModel
    reason: str


def compile_model(path: Path, settings: ModelSettings, options: EngineOptions) -> Choice:
    require_weights(path)
    target = find_target(settings.target_device)
    outline = read_outline(path) if path.suffix.lower() == ".onnx" else None

    if settings.backend == "onnxruntime" or target.is_cuda:
        reason = "the device is CUDA" if target.is_cuda else "backend is set"
        return Choice(_with_onnxruntime(path, outline, settings, target, options), reason)

    openvino = partial(OpenVinoModel, path, outline, settings, target, options)
    if settings.backend == "openvino":
        return Choice(openvino(), "backend is set")
    if outline is None:
        return Choice(openvino(), "the file is not ONNX")
    if target != CPU:
        return Choice(openvino(), f"the device is {target}")
    properties = settings.plugin_config.for_device("CPU")
    if needs := settings.reshaping_settings + providers.without_equal(properties):
        return Choice(openvino(), f"{needs[0]} needs OpenVINO")

    is_small = _is_small(outline)
    onnxruntime = partial(OnnxRuntimeModel, path, outline, providers.cpu_provider(properties, is_small=is_small))
    if inexact := _beyond_openvino(outline):
        return Choice(onnxruntime(), f"the model has {inexact}, which OpenVINO refuses or does not keep exact")
    if any(port.datatype == "BYTES" for port in outline.inputs):
        return _first_that_loads(openvino, "only OpenVINO takes strings that are not UTF-8", onnxruntime)
    if is_small:
        return _first_that_loads(onnxruntime, "the model is small, so ONNX Runtime is faster", openvino)
    return _first_that_loads(openvino, "the model is not small", onnxruntime)


def _is_small(outline: Outline) -> bool:
    """A convolution's work grows with its input, however few its weights."""
    limit = SMALL_MODEL_BYTES if engine_cores() > 1 else _SMALL_ON_ONE_CORE_BYTES
    return outline.total_bytes < limit and not any("Conv" in name for name in outline.operators)


def _beyond_openvino(outline: Outline) -> str | None:
    if "ai.onnx.ml" in outline.domains:
        return "ai.onnx.ml operators"
    if outline.uses_fp64:
        return "FP64"
    wide = [port.datatype for port in outline.outputs if port.datatype in ("INT64", "UINT64", "UINT32")]
    return f"{wide[0]} outputs" if wide else None


def _first_that_loads(first: Callable[[], CompiledModel], reason: str, second: Callable[[], CompiledModel]) -> Choice:
    try:
        return Choice(first(), reason)
    except LoadError as refusal:
        try:
            return Choice(second(), str(refusal))
        except LoadError as error:
            raise LoadError(str(error) if str(error) == str(refusal) else f"{refusal}\n{error}") from None


def _with_onnxruntime(
    path: Path, outline: Outline | None, settings: ModelSettings, target: Target, options: EngineOptions
) -> CompiledModel:
    if target.is_cuda and settings.backend == "openvino":
        raise LoadError("CUDA is not an OpenVINO device; leave backend out")
    if outline is None:
        raise LoadError(f"ONNX Runtime reads only .onnx files, not {path.name}")
    if settings.reshaping_settings:
        raise LoadError(f"ONNX Runtime cannot apply {', '.join(settings.reshaping_settings)}; only OpenVINO can")
    properties = settings.plugin_config.for_device(target.devices[0] if target.is_cuda else "CPU")
    if target.is_cuda:
        provider = providers.cuda_provider(target, properties)
    elif settings.target_device or providers.without_equal(properties):
        provider = providers.openvino_provider(settings, target, options)
    else:
        provider = providers.cpu_provider(properties, is_small=_is_small(outline))
    return OnnxRuntimeModel(path, outline, provider)
