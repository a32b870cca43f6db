"""`plugin_config`: checked and converted once, so that every engine sees one spelling of each key and value."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from corkage.devices.property_types import READ_ONLY, WRITABLE, Value
from corkage.devices.targets import family, is_same_device, parse_target
from corkage.errors import short_repr

Properties = dict[str, Value]

_LEGACY_KEYS = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
}
_LEGACY_STREAMS = {
    "CPU_THROUGHPUT_AUTO": ("PERFORMANCE_HINT", "THROUGHPUT"),
    "GPU_THROUGHPUT_AUTO": ("PERFORMANCE_HINT", "THROUGHPUT"),
    "CPU_THROUGHPUT_NUMA": ("NUM_STREAMS", "NUMA"),
}


@dataclass(frozen=True)
class PluginConfig:
    """A parsed `plugin_config`: the properties for all devices, and those for single devices."""

    common: Properties = field(default_factory=dict)
    per_device: dict[str, Properties] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def only_for(self, device: str) -> Properties:
        """What DEVICE_PROPERTIES holds for a device. `GPU` covers every GPU, and `GPU.1` overrides it."""
        properties = dict(self.per_device.get(family(device), {}))
        for name, own in self.per_device.items():
            if "." in name and is_same_device(name, device):
                properties |= own
        return properties

    def for_device(self, device: str) -> Properties:
        return self.common | self.only_for(device)


def parse_plugin_config(given: Mapping[str, object]) -> PluginConfig:
    """Raises ValueError for a bad setting. An unknown key is kept, for the installed plugin to judge."""
    warnings: list[str] = []
    per_device: dict[str, Properties] = {}
    common = dict(given)
    for key in [key for key in given if key.strip().upper() == "DEVICE_PROPERTIES"]:
        devices = common.pop(key)
        if not isinstance(devices, dict) or not all(isinstance(own, dict) for own in devices.values()):
            example = '{"CPU": {"NUM_STREAMS": 2}}'
            raise ValueError(f"DEVICE_PROPERTIES cannot be {short_repr(devices)}: expected a map such as {example}")
        per_device |= {str(parse_target(name)): _parse(own, warnings) for name, own in devices.items()}
    return PluginConfig(_parse(common, warnings), per_device, tuple(warnings))


def _parse(given: Mapping[str, object], warnings: list[str]) -> Properties:
    properties: Properties = {}
    for spelling, raw in given.items():
        key = spelling.strip().upper()
        if key in _LEGACY_KEYS:
            key, raw = _LEGACY_STREAMS.get(str(raw).upper(), (_LEGACY_KEYS[key], raw))
        value = _convert(key, raw)
        if key == "AFFINITY":
            key, value = "ENABLE_CPU_PINNING", value in ("CORE", "HYBRID_AWARE")
            warnings.append(f"OpenVINO no longer has AFFINITY; using {key}={str(value).lower()} in its place")
        if properties.setdefault(key, value) != value:
            raise ValueError(f"{key} is set twice, to {properties[key]} and (as {spelling}) to {value}")
    return properties


def _convert(key: str, raw: object) -> Value:
    if key in READ_ONLY:
        raise ValueError(f"{key} is read-only: it describes a device or a model and cannot be set")
    if key == "MODEL_PTR":
        raise ValueError("MODEL_PTR holds a model object, so it cannot be set from a file or a flag")
    if key not in WRITABLE:
        if not isinstance(raw, Value):
            raise ValueError(f"{key} cannot be {short_repr(raw)}: expected a string, a number or a boolean")
        return raw
    try:
        return WRITABLE[key].convert(raw)
    except (ValueError, KeyError):
        raise ValueError(f"{key} cannot be {short_repr(raw)}: expected {WRITABLE[key].allowed}") from None
