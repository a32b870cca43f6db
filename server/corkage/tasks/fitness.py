"""Refuses a task that a model was not trained for, since it would run and answer with nonsense."""

from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError, short_repr
from corkage.tasks.model_folder import CONFIG, ModelConfig, infer_task, read_config, task_of_architecture


def refuse_other_task(folder: Path, settings: ModelSettings, *, is_converted: bool = False) -> None:
    """An export shows by its outputs what it can do, and its config may be that of the model that it was made from.

    Weights that are still to be converted have only their config, and would get a head of random numbers.
    """
    task, config = settings.task, read_config(folder)
    own = task_of_architecture(config)
    if not task or not own or task in (own, infer_task(folder)) or _also_suits(task, own, config, settings):
        return
    is_certain = own.gives_labels or (is_converted and not (task.is_generative and own.is_generative))
    if is_certain:
        what = short_repr((config.architectures or ["a model of timm"])[0])
        labels = f", with the classes {short_repr([*config.id2label.values()])}" if config.id2label else ""
        raise LoadError(f"task is {task}, but its {CONFIG} says {what}{labels}, which is for {own}; leave task out")


def _also_suits(task: Task, own: Task, config: ModelConfig, settings: ModelSettings) -> bool:
    if task is Task.EMBEDDINGS:
        # Any text model has vectors within, if its owner says how to pool them.
        return not own.takes_images and (bool(settings.pooling) or not own.gives_labels)
    if (task, own) == (Task.RERANK, Task.TEXT_CLASSIFICATION):
        labels = [str(each).lower() for each in (config.id2label or {}).values()]
        words = "relevan", "score", "match", "similar", "yes", "true", "1"
        return len(labels) <= 1 or (len(labels) == 2 and any(word in labels[-1] for word in words))
    # A model with code of its own may be called anything, and many that generate end in "Model".
    return (task, own) == (Task.TEXT_CLASSIFICATION, Task.RERANK) or (own is Task.EMBEDDINGS and bool(config.auto_map))
