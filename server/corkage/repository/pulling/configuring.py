"""Writes the graph.pbtxt of a model's folder from the flags, as `--configure` asks."""

from pathlib import Path

from corkage.config.editing import replace_file
from corkage.config.flags import UsageError
from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError
from corkage.repository import passed_over
from corkage.repository.storage.local import LocalFolder
from corkage.repository.task_files import find_task_files
from corkage.servables.tasks.graph_file import GRAPH_FILE, read_task_graph, task_graph_text
from corkage.servables.tasks.model_folder import UNKNOWN_TASK, infer_task
from corkage.servables.tasks.recipe import refuse_other_tasks_settings


def task_of(folder: Path, settings: ModelSettings) -> Task:
    """Raises an error unless it can be served with these settings."""
    if not (task := settings.task or infer_task(folder)):
        raise UsageError(UNKNOWN_TASK)
    if not task.is_served:
        raise UsageError(task.refusal)
    refuse_other_tasks_settings(task, settings)
    return task


def configure(folder: Path, settings: ModelSettings) -> Task:
    """What an earlier graph for the same task says is kept, unless the settings say otherwise."""
    path, earlier = folder / GRAPH_FILE, None
    if path.exists() and not (earlier := read_task_graph(path)):
        raise LoadError(f"{path} is not a graph for embeddings or rerank, so it is not replaced; remove it first")
    models_path = earlier.models_path if earlier else "./"
    if not find_task_files(place := LocalFolder(str(folder / models_path)), "", {}):
        advice = "an IR or ONNX model; with numbered versions, configure the folder of each"
        raise UsageError(passed_over.no_model_in(place, str(folder / models_path), advice))
    if earlier and settings.task in (None, earlier.settings.task):
        settings = earlier.beneath(settings)
    text = task_graph_text(task := task_of(folder, settings), settings, models_path)
    try:
        # Writing the same again would reload the model in a server that has it.
        if not earlier or path.read_bytes() != text.encode():
            replace_file(path, text.encode())
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from None
    return task
