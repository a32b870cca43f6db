"""Folds layouts, preprocessing and shapes into a model's graph, so that its ports match what the client sends."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import openvino as ov
from openvino import opset15 as ops
from openvino.preprocess import ColorFormat, PrePostProcessor

from corkage.config.fields import EVERY_PORT
from corkage.config.grammars import AUTO, LayoutChange
from corkage.config.kind_settings import TensorSettings
from corkage.engines.openvino.ports import as_fed, openvino_shape, openvino_type
from corkage.errors import LoadError, suggestion
from corkage.tensors.layouts import spell_out
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import FREE, Dimension, PartialShape

Setting = TypeVar("Setting")

_COLOR_FORMATS = {
    "RGB": ColorFormat.RGB,
    "BGR": ColorFormat.BGR,
    "GRAY": ColorFormat.GRAY,
    "NV12": ColorFormat.NV12_SINGLE_PLANE,
    "NV12_2": ColorFormat.NV12_TWO_PLANES,
    "I420": ColorFormat.I420_SINGLE_PLANE,
    "I420_3": ColorFormat.I420_THREE_PLANES,
}
# Each plane becomes an input, named `<input>/<plane>`.
_PLANES = {"NV12_2": ["Y", "UV"], "I420_3": ["Y", "U", "V"]}
_PREPROCESSING = ("color_format", "precision", "mean", "scale")


def add_processing(model: Any, settings: TensorSettings, inputs: Ports, outputs: Ports) -> Any:
    steps = [key for key in _PREPROCESSING if getattr(settings, key)]
    if not steps and not settings.layout:
        return model
    processor = PrePostProcessor(model)
    layouts = _by_name("layout", settings.layout, inputs, outputs)
    for ports, side in ((inputs, processor.input), (outputs, processor.output)):
        for name, change in layouts.items():
            # Where an input and an output share a name, the input is meant.
            if (port := ports.find(name)) and (ports is inputs or not inputs.find(name)):
                _set_layout(side(port.index), port, change)
    if steps:
        port = _only_input(steps[0], inputs, "")
        unchanged = LayoutChange(port.layout, port.layout)
        declared = next((change for name, change in layouts.items() if name in port.names), unchanged)
        _add_preprocessing(processor.input(0), settings, port, declared)
    return processor.build()


def _set_layout(side: Any, port: Port, change: LayoutChange) -> None:
    for layout in change:
        if port.shape.rank is not None and spell_out(layout, port.shape.rank) is None:
            raise LoadError(f"layout {layout} does not fit {port.name!r}, whose shape is {port.shape}")
    side.tensor().set_layout(ov.Layout(change.client))
    side.model().set_layout(ov.Layout(change.model))


def _add_preprocessing(side: Any, settings: TensorSettings, port: Port, layouts: LayoutChange) -> None:
    client_layout, layout = layouts
    per_channel = [key for key in ("mean", "scale") if len(getattr(settings, key) or ()) > 1]
    if "C" not in layout and (needy := ["color_format"] if settings.color_format else per_channel):
        raise LoadError(f"{needy[0]} needs to know which axis holds the channels; set layout, for example NHWC:NCHW")
    if settings.color_format:
        client = settings.color_format.client
        if {*settings.color_format} == {"RGB", "BGR"}:
            # OpenVINO merges its own conversion into the first convolution, so the input's other readers would miss it.
            side.preprocess().custom(partial(_reverse_channels, client_layout))
        else:
            side.tensor().set_color_format(_COLOR_FORMATS[client], _PLANES.get(client, []))
            side.preprocess().convert_color(_COLOR_FORMATS[settings.color_format.model])
    if settings.precision:
        side.tensor().set_element_type(openvino_type(as_fed(settings.precision.client)))
        side.preprocess().convert_element_type(openvino_type(settings.precision.model))
    for key in ("mean", "scale"):
        if values := getattr(settings, key):
            getattr(side.preprocess(), key)(list(values) if key in per_channel else values[0])


def _reverse_channels(layout: str, pixels: Any) -> Any:
    shape = pixels.get_partial_shape()
    axis = (spell_out(layout, len(shape) if shape.rank.is_static else 4) or "").find("C")
    if axis < 0 or (shape.rank.is_static and not shape[axis].compatible(ov.Dimension(3))):
        raise RuntimeError(f"RGB and BGR need three channels, and the input is {shape} in layout {layout}")
    return ops.slice(pixels, [-1], [-4], [-1], [axis]).output(0)


def reshape(model: Any, inputs: Ports, shapes: Mapping[str, PartialShape]) -> None:
    if shapes:
        model.reshape({inputs[name].index: openvino_shape(shape) for name, shape in shapes.items()})


def configured_shapes(settings: TensorSettings, inputs: Ports) -> dict[str, PartialShape]:
    """The shapes that `shape` or `batch_size` gives to inputs, apart from those that are auto."""
    if settings.shape:
        return {name: shape for name, shape in _shape_settings(settings, inputs).items() if shape != AUTO}
    if isinstance(settings.batch_size, Dimension):
        return _with_batch(inputs, settings.batch_size)
    return {}


def auto_shapes(settings: TensorSettings, inputs: Ports) -> dict[str, PartialShape]:
    """For each input that is auto, the shapes that a request may ask it to take."""
    if settings.shape:
        automatic = [inputs[name] for name, shape in _shape_settings(settings, inputs).items() if shape == AUTO]
        return {port.name: _changed(port, lambda *_: FREE) for port in automatic}
    return _with_batch(inputs, FREE) if settings.batch_size == AUTO else {}


def _shape_settings(settings: TensorSettings, inputs: Ports) -> dict[str, Any]:
    if settings.shape.get(EVERY_PORT) == AUTO:
        return {port.name: AUTO for port in inputs}
    return _by_name("shape", settings.shape, inputs)


def _with_batch(inputs: Ports, batch: Dimension) -> dict[str, PartialShape]:
    batched = [port for port in inputs if port.batch_axis is not None]
    if not batched:
        raise LoadError("batch_size needs an input with a batch axis: N in its layout, or else its first axis")
    return {
        port.name: _changed(port, lambda port, axis, dimension: batch if axis == port.batch_axis else dimension)
        for port in batched
    }


def _changed(port: Port, change: Callable[[Port, int, Dimension], Dimension]) -> PartialShape:
    if port.shape.dimensions is None:
        return port.shape
    return PartialShape(tuple(change(port, axis, size) for axis, size in enumerate(port.shape.dimensions)))


def _by_name(key: str, given: dict[str, Setting], inputs: Ports, outputs: Ports | None = None) -> dict[str, Setting]:
    if EVERY_PORT in given:
        return {_only_input(key, inputs, "; give it as an object, by input name").name: given[EVERY_PORT]}
    known = [name for port in (*inputs, *(outputs or ())) for name in port.names]
    for name in given.keys() - known:
        has = f"inputs {inputs}" + (f" and outputs {outputs}" if outputs else "")
        raise LoadError(f"{key} names {name!r}{suggestion(name, known)}, but the model has {has}")
    return given


def _only_input(key: str, inputs: Ports, advice: str) -> Port:
    if len(inputs) != 1:
        raise LoadError(f"this {key} suits only a model with one input, and this one has {inputs}{advice}")
    return inputs[0]
