"""Writes the graph.pbtxt of a model's folder from the flags, as `--configure` asks."""

import posixpath
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.engines.files import is_gguf
from corkage.errors import LoadError, UsageError
from corkage.formats import passed_over
from corkage.formats.format import Place
from corkage.formats.task_files import TASK_MODEL, find_task_files
from corkage.runtime.output_files import write_output
from corkage.storage.local import LocalFolder
from corkage.tasks.fitness import refuse_other_task
from corkage.tasks.graph_file import GRAPH_FILE, read_task_graph, task_graph_text
from corkage.tasks.model_folder import UNKNOWN_TASK, infer_task


def task_of(folder: Path, settings: ModelSettings) -> Task:
    """Raises an error unless it can be served with these settings."""
    if not (task := settings.task or infer_task(folder)):
        raise UsageError(UNKNOWN_TASK)
    refuse_other_task(folder, settings)
    settings.as_kind(task.kind.settings)
    return task


def gguf_task(settings: ModelSettings) -> Task:
    if settings.task not in (None, Task.TEXT_GENERATION):
        raise UsageError(f"the task {settings.task} needs OpenVINO IR, ONNX or PyTorch weights, and not GGUF")
    return Task.TEXT_GENERATION


def configure(folder: Path, settings: ModelSettings) -> Task:
    """What an earlier graph for the same task says is kept, unless the settings say otherwise."""
    path, earlier = folder / GRAPH_FILE, None
    if path.exists() and not (earlier := read_task_graph(path)):
        raise LoadError(f"{path} is not the graph of a task, so it is not replaced; remove it first")
    models_path = earlier.models_path if earlier else "./"
    if not is_gguf(models_path):
        if not (files := find_task_files(Place(models := LocalFolder(str(folder / models_path))))):
            advice = f"{TASK_MODEL}; with numbered versions, configure the folder of each"
            raise UsageError(passed_over.no_model_in(models, str(folder / models_path), advice))
        models_path = posixpath.join(models_path, files.main) if is_gguf(files.main) else models_path
    if is_gguf(models_path):
        settings = settings.model_copy(update={"task": gguf_task(settings)})
    if earlier and settings.task in (None, earlier.settings.task):
        settings = earlier.beneath(settings)
    text = task_graph_text(task := task_of(folder, settings), settings, models_path)
    # Writing the same again would reload the model in a server that has it.
    if not earlier or path.read_bytes() != text.encode():
        write_output(path, text.encode())
    return task
