"""Reads what a generative model's files say, and starts its process."""

from importlib.util import find_spec
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.tasks import Task
from corkage.devices.cpu_budget import usable_cores
from corkage.engines.files import is_gguf
from corkage.engines.interface import EngineOptions
from corkage.engines.inventory import find_target
from corkage.errors import LoadError
from corkage.lifecycle.model_process import ModelProcess
from corkage.runtime.threads import run_blocking
from corkage.tasks.genai.messages import Launch
from corkage.tasks.generative import GenerativeLoadSpec
from corkage.tasks.model_folder import DIFFUSION_INDEX

_EXTRA = ("openvino_genai", "jinja2", "jsonschema_rs", "av", "gguf")
_DENOISERS = ("unet/openvino_model.xml", "transformer/openvino_model.xml")


def require_genai(task: Task) -> None:
    if not all(map(find_spec, _EXTRA)):
        raise LoadError(f'the task {task} needs the extra genai: pip install ".[genai]"')


async def start_generative_model(
    process: ModelProcess, main_file: Path, settings: ModelSettings, server: ServerSettings
) -> GenerativeLoadSpec:
    """The settings name the task. Raises LoadError."""
    task = settings.task
    assert task
    require_genai(task)
    _refuse_what_does_not_apply(main_file, settings)
    target = await run_blocking(lambda: find_target(settings.target_device))
    if target.is_cuda:
        raise LoadError(f"the task {task} runs on OpenVINO's devices, and not on CUDA")
    settings, recipe, preparation = await task.servable_class.prepare(main_file, settings, target, process.folder)
    # The workers share the one process, so it has all the cores.
    options = EngineOptions(server.cache_dir, cores=usable_cores(), fast_precision=server.fast_precision)
    path = main_file if is_gguf(main_file.name) else main_file.parent
    launch = Launch(task, path, _weights_file(main_file), settings, target, options)
    launched = await process.start(launch, server.cache_folder, preparation)
    return GenerativeLoadSpec(settings, process.address, launched, recipe)


def _refuse_what_does_not_apply(main_file: Path, settings: ModelSettings) -> None:
    if settings.backend == "onnxruntime":
        raise LoadError(f"backend does not apply to the task {settings.task}, which only OpenVINO can run")
    if main_file.suffix not in (".xml", ".json") and not is_gguf(main_file.name):
        raise LoadError(f"the task {settings.task} needs OpenVINO IR from optimum-cli, and not {main_file.name}")
    if is_gguf(main_file.name) and settings.task is not Task.TEXT_GENERATION:
        raise LoadError(f"a GGUF file serves text_generation, and not {settings.task}")


def _weights_file(main_file: Path) -> Path | None:
    if main_file.name == DIFFUSION_INDEX:
        return next(filter(Path.exists, (main_file.parent / name for name in _DENOISERS)), None)
    return None if is_gguf(main_file.name) else main_file
