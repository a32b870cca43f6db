"""Hands each property to the plugins that take it. The installed plugin decides what it takes."""

from dataclasses import dataclass, field
from typing import Any

from corkage.devices.cpu_budget import visible_cores
from corkage.devices.properties import PluginConfig, Properties
from corkage.devices.property_types import WRITABLE
from corkage.devices.targets import Target, family
from corkage.engines.openvino.core import supported_properties
from corkage.errors import LoadError, suggestion

# OpenVINO's core acts on these itself, so plugins need not list them.
_CORE_KEYS = frozenset({"CACHE_DIR", "CACHE_MODE", "AUTO_BATCH_TIMEOUT", "ALLOW_AUTO_BATCHING"})
# These are applied before any model is compiled.
PROCESS_KEYS = frozenset({"ENABLE_MMAP", "FORCE_TBB_TERMINATE"})


@dataclass
class RoutedProperties:
    # For the core, and for the virtual device if there is one.
    outer: Properties = field(default_factory=dict)
    per_device: dict[str, Properties] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def route_properties(config: PluginConfig, target: Target, cores: int) -> RoutedProperties:
    """Raises LoadError for a key that no part of the target takes."""
    routed = RoutedProperties(per_device={device: {} for device in target.devices})
    for key, value in config.common.items():
        takers = [device for device in target.devices if _takes(device, key)]
        if key in _CORE_KEYS | PROCESS_KEYS or (target.virtual and _takes(target.virtual, key)):
            routed.outer[key] = value
        elif takers:
            for device in takers:
                routed.per_device[device][key] = value
        elif any(_may_take(device, key) for device in target.absent):
            routed.warnings.append(f"{key} is not in effect, since the model runs on no {' or '.join(target.absent)}")
        else:
            raise _refusal(key, target.devices)

    for device, properties in routed.per_device.items():
        for key, value in config.only_for(device).items():
            if not _takes(device, key) and key not in _CORE_KEYS:
                raise _refusal(key, [device])
            properties[key] = value
        if family(device) == "CPU":
            # Pinned models all pick the same cores, and two that are busy at once lose a quarter of their rate.
            properties.setdefault("ENABLE_CPU_PINNING", False)
            # The plugin follows the affinity mask by itself, but not a cgroup's quota.
            if cores < visible_cores() and not properties.get("INFERENCE_NUM_THREADS"):
                properties["INFERENCE_NUM_THREADS"] = cores
    return routed


def compile_properties(routed: RoutedProperties, target: Target) -> dict[str, Any]:
    """The properties in the form that compiling for the target takes."""
    per_device = {device: as_plugin_strings(own) for device, own in routed.per_device.items()}
    # BATCH hands every key on to its one device.
    if target.virtual not in (None, "BATCH"):
        return as_plugin_strings(routed.outer) | {"DEVICE_PROPERTIES": per_device}
    return as_plugin_strings(routed.outer) | per_device[target.devices[0]]


def as_plugin_strings(properties: Properties) -> dict[str, str]:
    """Strings are the one form that every plugin parses; the GPU's refuses an integer NUM_STREAMS."""
    return {
        key: ("YES" if value else "NO") if isinstance(value, bool) else str(value)
        for key, value in properties.items()
        if key not in PROCESS_KEYS
    }


def _takes(device: str, key: str) -> bool:
    return supported_properties(device).get(key, "RO") != "RO"


def _may_take(absent_device: str, key: str) -> bool:
    return key in WRITABLE or key.startswith(f"{family(absent_device)}_")


def _refusal(key: str, devices: list[str]) -> LoadError:
    if any(key in supported_properties(device) for device in devices):
        return LoadError(f"plugin_config: {key} is read-only on {', '.join(devices)}")
    allowed = sorted({known for device in devices for known in supported_properties(device) if _takes(device, known)})
    hint = "" if key in WRITABLE else suggestion(key, [*allowed, *WRITABLE, "DEVICE_PROPERTIES"])
    return LoadError(
        f"plugin_config: {key} is not a property of {' or '.join(devices)}{hint}. It takes {', '.join(allowed)}"
    )
