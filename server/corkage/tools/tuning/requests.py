"""Which requests tuning sends: those that are given, or else the entry's own, a task's sentences or a made-up one."""

from collections.abc import Sequence
from typing import Any

from corkage.accuracy.trial_requests import own_texts, text_rows
from corkage.config.kind_settings import with_folders_opened
from corkage.config.model_settings import ModelSettings
from corkage.errors import CorkageError, short_repr
from corkage.tools.benchmarking.sample_inputs import made_up_inputs
from corkage.verification.request_files import Inputs, is_for_task, read_requests
from corkage_client import ModelMetadata


def tuning_requests(
    files: Sequence[str], texts: Sequence[str], shapes: Any, model: ModelMetadata, settings: ModelSettings
) -> list[tuple[str, Inputs]]:
    """Each comes with what to call it."""
    try:
        files = with_folders_opened(files if files or texts else settings.verify_inputs)
    except OSError as error:
        raise CorkageError(f"{error.filename}: {error.strerror}") from None
    if not settings.task:
        requests = read_requests(files, texts, model)
        return requests or [("the made-up request", made_up_inputs(model, shapes, "--input_shape"))]
    if settings.task.takes_images:
        if not (images := [each for each in files if is_for_task(each, settings)]):
            raise CorkageError(f"the task {settings.task} is tuned on images; give some files, or a folder of them")
        return read_requests(images, [], model)
    names = ["query", "documents"] if "query" in model.inputs else list(model.inputs)
    texts = [*texts, *own_texts([each for each in files if is_for_task(each, settings)])]
    # A task's other verify_inputs are tensors for the model within it.
    bodies = [each for each in files if each.lower().endswith(".json") and each not in settings.verify_inputs]
    rows = text_rows(len(names), texts) if texts or not bodies else []
    made = [(short_repr(row[-1]), {name: [text] for name, text in zip(names, row, strict=True)}) for row in rows]
    return read_requests(bodies, [], model) + made
