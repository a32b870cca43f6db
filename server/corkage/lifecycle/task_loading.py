"""Decides which task a fetched model serves, and with which settings."""

from pathlib import Path
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.tasks import Task
from corkage.devices.targets import CPU
from corkage.engines.files import is_gguf, is_model_file
from corkage.engines.inventory import find_target
from corkage.errors import LoadError
from corkage.formats.format import TaskSource, VersionFiles
from corkage.tasks.encoders.recipe import Recipe, read_recipe
from corkage.tasks.fitness import refuse_other_task
from corkage.tasks.graph_file import with_streams
from corkage.tasks.labelling.image_recipe import ImageRecipe, read_image_recipe
from corkage.tasks.model_folder import UNKNOWN_TASK, infer_task

_CORES_PER_STREAM = 4


class TaskPlan(NamedTuple):
    settings: ModelSettings
    # A generative task has none, since its files are read as its process starts.
    recipe: Recipe | ImageRecipe | None = None


def serves_task(source: TaskSource | None, model_file: Path) -> bool:
    """Otherwise a model serves its tensors. Blocks, and raises LoadError."""
    if source is None or not source.is_implied:
        return source is not None
    # A classifier's export has always served its tensors, and its clients send those.
    return bool((task := infer_task(model_file.parent)) and not task.gives_labels)


def plan_task(files: VersionFiles, model_file: Path, own: ModelSettings, server: ServerSettings) -> TaskPlan:
    """Blocks, and raises LoadError."""
    source = files.task
    assert source
    folder = model_file.parent.parent if source.is_in_subfolder else model_file.parent
    settings = source.graph.beneath(own) if source.graph else own
    if settings.has_auto_shape:
        raise LoadError("an auto shape does not apply to a task; use -1")
    if not (task := settings.task or (Task.TEXT_GENERATION if is_gguf(model_file.name) else infer_task(folder))):
        raise LoadError(UNKNOWN_TASK)
    # A graph was checked when it was written, or else is its owner's word.
    if not source.graph:
        refuse_other_task(folder, settings)
    settings.as_kind(task.kind.settings)
    if task.is_generative:
        return TaskPlan(with_streams(settings.model_copy(update={"task": task})))
    if not is_model_file(model_file.name):
        raise LoadError(f"the task {task} needs OpenVINO IR or ONNX, and not {model_file.name}")
    if task.takes_images:
        pictures = read_image_recipe(folder, task, settings, server.max_request_bytes)
        return TaskPlan(with_streams(settings.model_copy(update={"task": task})), pictures)
    recipe = read_recipe(folder, task, settings, _sentence_folder(folder, files, task, settings, server))
    streams = settings.num_streams or _default_streams(settings, server.cores_per_worker)
    # The task forms the batches, so to the engine and to verification this is a model without any.
    settings = settings.model_copy(update={"task": task, "dynamic_batching": None, "num_streams": streams})
    return TaskPlan(with_streams(settings), recipe)


def _sentence_folder(
    folder: Path, files: VersionFiles, task: Task, settings: ModelSettings, server: ServerSettings
) -> Path:
    """Only a model that is on the hub makes the server ask the hub."""
    if task is not Task.EMBEDDINGS or not settings.base_path.startswith("hf://"):
        return folder
    from corkage.lifecycle.pulling.base_model import needs_base_model, with_base_model_files

    if not needs_base_model(folder, settings):
        return folder
    commit = str(files.fingerprints[0][1])
    return with_base_model_files(settings.base_path, commit, folder, server.cache_folder)


def _default_streams(settings: ModelSettings, cores: int) -> int | None:
    """A CPU gets through a fifth more texts with two small batches at once than with all its cores on one."""
    is_chosen = settings.nireq or {"NUM_STREAMS", "PERFORMANCE_HINT"} & settings.plugin_config.for_device("CPU").keys()
    if is_chosen or find_target(settings.target_device) != CPU:
        return None
    return min(cores, max(2, cores // _CORES_PER_STREAM))
