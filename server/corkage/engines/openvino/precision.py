"""The precision that OpenVINO computes a model in."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from corkage.config.kind_settings import PRECISION_PROPERTIES
from corkage.devices.properties import PluginConfig
from corkage.devices.targets import family
from corkage.engines.openvino.core import as_json, core
from corkage.engines.openvino.routing import RoutedProperties
from corkage.engines.rungs import Rung
from corkage.tensors.element_types import BY_DATATYPE, ELEMENT_TYPES

_HINT, _MODE = PRECISION_PROPERTIES
# With 8-bit weights, this many of them share a scale, and as many of one row's values. No scale spans two rows.
GROUP_SIZE = 32
_FINEST_FIRST = ("FP64", "FP32", "TF32", "FP16", "BF16", "INT8")


def coarsest(datatypes: Iterable[str]) -> str:
    """The floating-point or quantised type among these that rounds the most."""
    return max((each for each in datatypes if each in _FINEST_FIRST), key=_FINEST_FIRST.index, default="FP32")


def weights_type(model: Any) -> str:
    """What most of the weights are stored as: FP32, FP16, BF16, or INT8 for any kind of quantisation."""
    counts = dict.fromkeys(("FP32", "FP16", "BF16", "INT8"), 0)
    for node in model.get_ops():
        kind = node.get_type_name()
        if kind in ("FakeQuantize", "FakeConvert"):
            return "INT8"
        if kind == "Constant":
            element_type, shape = ELEMENT_TYPES.get(node.get_element_type().to_string()), node.get_output_shape(0)
            if element_type and element_type.datatype in ("FP32", "FP16", "BF16"):
                counts[element_type.datatype] += math.prod(shape)
            elif element_type and element_type.bits <= 8 and element_type.datatype != "BOOL" and len(shape) > 1:
                counts["INT8"] += math.prod(shape)
    return max(counts, key=counts.__getitem__)


def rounding_type(model: Any) -> str:
    """The coarsest type that the file itself computes in. Weights that are only stored as FP16 do not count."""
    computed = (node for node in model.get_ops() if node.get_type_name() != "Constant")
    names = {output.get_element_type().to_string() for node in computed for output in node.outputs()}
    floats = [ELEMENT_TYPES[name].datatype for name in names & {"f16", "bf16"}]
    return "INT8" if weights_type(model) == "INT8" else coarsest(floats)


def default_precision(device: str) -> str:
    try:
        precision = ELEMENT_TYPES[as_json(core().get_property(device, _HINT))].datatype
    except (RuntimeError, KeyError):
        precision = ""
    # An accelerator that reports no precision is taken to compute in FP16.
    return precision if precision in _FINEST_FIRST else "FP16"


def is_left_open(config: PluginConfig, device: str) -> bool:
    return {_HINT, _MODE}.isdisjoint(config.for_device(device))


def keep_fp32(routed: RoutedProperties, config: PluginConfig, families: Collection[str] = ("CPU", "GPU")) -> None:
    """An NPU has no FP32, and is used only where it is named."""
    for device, properties in routed.per_device.items():
        # Where FP32 is the default anyway, the hint would only make cached compilations miss.
        if family(device) in families and is_left_open(config, device) and default_precision(device) != "FP32":
            properties[_HINT] = "f32"


def keep_values_unquantised(routed: RoutedProperties, config: PluginConfig) -> None:
    """Where weights have 8 bits or fewer, the CPU plugin would also round a request's values to 8 bits."""
    if "CPU" in routed.per_device and is_left_open(config, "CPU"):
        routed.per_device["CPU"].setdefault("DYNAMIC_QUANTIZATION_GROUP_SIZE", 0)


def rungs_of(device: str) -> dict[Rung, str | None]:
    """Each rung to try on it, the finest first, with the reason if the device has no use for it."""
    abilities = core().get_property(device, "OPTIMIZATION_CAPABILITIES")
    half = Rung.FP16 if "FP16" in abilities and "BF16" not in abilities else Rung.BF16
    rungs = [half, *([Rung.NARROW_WEIGHTS] if family(device) == "CPU" else []), Rung.STATIC_INT8]
    return {
        rung: None if rung.datatype in abilities else f"this {family(device)} has no {rung.datatype}" for rung in rungs
    }


def use_rung(routed: RoutedProperties, rung: Rung) -> None:
    for device, properties in routed.per_device.items():
        if rung.datatype != "INT8":
            properties[_HINT] = BY_DATATYPE[rung.datatype].name
        elif family(device) == "CPU":
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = GROUP_SIZE


def precision_in_effect(routed: RoutedProperties) -> str:
    """The coarsest precision among the devices that may run the model."""

    def on(device: str) -> str:
        properties = routed.outer | routed.per_device[device]
        hinted = ELEMENT_TYPES.get(str(properties.get(_HINT)))
        if hinted is None or hinted.datatype not in _FINEST_FIRST:
            return "FP32" if properties.get(_MODE) == "ACCURACY" else default_precision(device)
        # A CPU without the instructions for a type ignores the hint.
        abilities = core().get_property(device, "OPTIMIZATION_CAPABILITIES")
        return hinted.datatype if hinted.datatype in abilities or family(device) != "CPU" else "FP32"

    return coarsest(map(on, routed.per_device))
