"""Refuses a model from its config.json if it could not be served, which spares the download."""

from pathlib import Path
from typing import Any

from corkage.config.tasks import Task
from corkage.errors import LoadError, short_repr
from corkage.tasks.labelling.image_recipe import processor_of
from corkage.tasks.labelling.objects import refuse_other_detectors
from corkage.tasks.model_folder import CONFIG, JsonObject, read_json

# These are the types with images that openvino-genai 2026.4 runs. It has no call that lists them.
VISION_TYPES = (
    *("deepseek_ocr2", "gemma3", "gemma3n", "gemma4", "gemma4_unified", "internvl_chat", "llava", "llava-qwen2"),
    *("llava_next", "llava_next_video", "minicpmo", "minicpmv", "muse_glimmer", "phi3_v", "phi4mm", "qwen2_5_vl"),
    *("qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_omni", "qwen3_omni_moe", "qwen3_vl", "videochat_flash_qwen"),
)


class _Kind(JsonObject):
    model_type: str = ""
    is_encoder_decoder: bool = False
    vision_config: dict[str, Any] | None = None


def refuse_unservable(name: str, folder: Path, task: Task) -> None:
    kind = read_json(folder / CONFIG, _Kind) or _Kind()
    if task is Task.OBJECT_DETECTION:
        refuse_other_detectors(kind.model_type)
    if task.takes_images:
        processor_of(folder)
    if task is Task.TEXT_GENERATION and kind.is_encoder_decoder:
        reason = "takes no model with an encoder"
    elif task is Task.TEXT_GENERATION and kind.vision_config and kind.model_type not in VISION_TYPES:
        reason = f"takes only these vision models: {', '.join(VISION_TYPES)}"
    elif task is Task.SPEECH_TO_TEXT and kind.model_type not in ("whisper", ""):
        reason = "takes only Whisper"
    else:
        return
    raise LoadError(
        f"{name} has the model_type {short_repr(kind.model_type)} in its {CONFIG}, and the task {task} {reason}. "
        "A Python handler can run it"
    )
