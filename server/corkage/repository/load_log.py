"""What the log says when a version starts to serve."""

import logging

from corkage.engines.openvino.precision import default_precision, is_left_open
from corkage.repository.records import LoadedVersion
from corkage.servables.descriptions import ServableInfo
from corkage.tensors.element_types import BY_DATATYPE

log = logging.getLogger(__name__)


def engine_summary(info: ServableInfo) -> str:
    """As in `OpenVINO on CPU in FP32`."""
    place = " on ".join(filter(None, [info.platform, ", ".join(info.description["execution_devices"])]))
    return " in ".join(filter(None, [place, info.description.get("precision")]))


def gives_up_quicker_precision(loaded: LoadedVersion) -> bool:
    """Whether it runs in FP32 only because nobody has asked for what this CPU is quicker in."""
    is_fp32 = engine_summary(loaded.info) == "OpenVINO on CPU in FP32"
    return is_fp32 and is_left_open(loaded.settings.plugin_config, "CPU") and default_precision("CPU") != "FP32"


class LoadLog:
    """Logs each load, and gives the advice on precision only once."""

    def __init__(self) -> None:
        self._has_advised = False

    def loaded(self, loaded: LoadedVersion, seconds: float) -> None:
        name, engine = loaded.settings.name, engine_summary(loaded.info)
        log.info("Serving %r version %s with %s (%.1f s)", name, loaded.version, engine, seconds)
        # A difference is logged among the warnings, and nothing needs saying where no check was called for.
        if (verification := loaded.verification) and verification.reference and not verification.warning:
            log.info("Verification of %r version %s: %s", name, loaded.version, str(verification))
        if not self._has_advised and gives_up_quicker_precision(loaded):
            self._advise_on_precision()
        for warning in loaded.warnings:
            log.warning("%r: %s", name, warning)

    def _advise_on_precision(self) -> None:
        self._has_advised, quicker = True, default_precision("CPU")
        log.info(
            "This CPU is quicker in %s, which keeps only two or three digits. To use it, start with "
            '--fast_precision, or give a model "plugin_config": {"INFERENCE_PRECISION_HINT": "%s"}',
            quicker,
            BY_DATATYPE[quicker].name,
        )
