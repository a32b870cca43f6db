"""What the log says when a version starts to serve."""

import logging
from functools import cache
from typing import Any

from corkage.engines.openvino.precision import default_precision, is_left_open
from corkage.repository.registry import LoadedVersion
from corkage.tensors.element_types import BY_DATATYPE

log = logging.getLogger(__name__)


def placement(platform: str, description: dict[str, Any]) -> str:
    """As in `OpenVINO on CPU in FP32`."""
    place = " on ".join(filter(None, [platform, ", ".join(description["execution_devices"])]))
    return " in ".join(filter(None, [place, description.get("precision")]))


def log_load(instance: LoadedVersion, description: dict[str, Any], seconds: float) -> None:
    name, place = instance.settings.name, placement(instance.servable.platform, description)
    log.info("Serving %r version %s with %s (%.1f s)", name, instance.version, place, seconds)
    # A difference is among the warnings, and nothing needs saying where no check was called for.
    if (verification := instance.verification) and verification.reference and not verification.warning:
        log.info("Verification of %r version %s: %s", name, instance.version, str(verification))
    if place == "OpenVINO on CPU in FP32" and is_left_open(instance.settings.plugin_config, "CPU"):
        _mention_quicker_precision()
    for warning in instance.warnings:
        log.warning("%r: %s", name, warning)


@cache
def _mention_quicker_precision() -> None:
    if (quicker := default_precision("CPU")) != "FP32":
        log.info(
            "This CPU is quicker in %s, which keeps only two or three digits. To use it, start with --fast_precision, "
            'or give a model "plugin_config": {"INFERENCE_PRECISION_HINT": "%s"}',
            quicker,
            BY_DATATYPE[quicker].name,
        )
