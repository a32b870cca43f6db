"""What the log says when a version starts to serve."""

import logging
from typing import Any

from corkage.engines.openvino.precision import default_precision, is_left_open
from corkage.servables.descriptions import ServableInfo
from corkage.serving.records import LoadedVersion

log = logging.getLogger(__name__)

_SUMMARY_KEYS = (
    *("dimensions", "pooling", "normalize", "max_length", "truncate", "default_prompt_name"),
    *("tool_parser", "reasoning_parser", "default_resolution"),
)


def engine_summary(info: ServableInfo) -> str:
    """As in `OpenVINO on CPU in FP32`."""
    place = " on ".join(filter(None, [info.platform, ", ".join(info.description["execution_devices"])]))
    return " in ".join(filter(None, [place, info.description.get("precision")]))


def task_summary(task: dict[str, Any]) -> str:
    """As in `for embeddings: dimensions 384, pooling CLS`."""
    settings = [
        f"{key} {str(task[key]).lower() if isinstance(task[key], bool) else task[key]}"
        for key in _SUMMARY_KEYS
        if task.get(key) is not None
    ]
    return ": ".join(filter(None, [f"for {task['name']}", ", ".join(settings)]))


def gives_up_quicker_precision(loaded: LoadedVersion) -> bool:
    """Whether it runs in FP32 only because nobody has asked for what this CPU is quicker in."""
    is_fp32 = engine_summary(loaded.info) == "OpenVINO on CPU in FP32" and not loaded.settings.accuracy
    return is_fp32 and is_left_open(loaded.settings.plugin_config, "CPU") and default_precision("CPU") != "FP32"


class LoadLog:
    """Logs each load, and gives the advice on precision only once."""

    def __init__(self, *, fast_precision: bool) -> None:
        self._needs_advice = not fast_precision

    def loaded(self, loaded: LoadedVersion, seconds: float, *, is_again: bool) -> None:
        name, engine = loaded.settings.name, engine_summary(loaded.info)
        if is_again:
            log.info("Loaded %r version %s again (%.1f s)", name, loaded.version, seconds)
            return
        task = f", {task_summary(described)}" if (described := loaded.info.description.get("task")) else ""
        rung = f". For {loaded.settings.accuracy}: {accuracy['summary']}" if (accuracy := loaded.accuracy) else ""
        log.info("Serving %r version %s with %s (%.1f s)%s%s", name, loaded.version, engine, seconds, task, rung)
        # A difference is logged among the warnings, and nothing needs saying where no check was called for.
        if (verification := loaded.verification) and verification.reference and not verification.warning:
            log.info("Verification of %r version %s: %s", name, loaded.version, str(verification))
        if self._needs_advice and gives_up_quicker_precision(loaded):
            self._advise_on_precision()
        for warning in loaded.warnings:
            log.warning("%r: %s", name, warning)

    def stays_in_fp32(self, loaded: LoadedVersion) -> None:
        accuracy, ladder = loaded.settings.accuracy, loaded.ladder
        assert accuracy and ladder
        level = logging.WARNING if ladder.problem else logging.INFO
        name, summary = loaded.settings.name, ladder.summary(accuracy)
        log.log(level, "%r version %s stays as it is. For %s: %s", name, loaded.version, accuracy, summary)

    def _advise_on_precision(self) -> None:
        self._needs_advice = False
        log.info(
            "This CPU is quicker in %s, which keeps only two or three digits. A model's accuracy says how much it may "
            "give up for that, and --fast_precision uses it for all models",
            default_precision("CPU"),
        )
