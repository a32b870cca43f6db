"""Chooses which of a repository's files are needed, and makes a folder that can be served from them."""

import logging
import posixpath
import shutil
import time
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.tasks import Task
from corkage.engines.files import is_gguf, is_model_file
from corkage.engines.onnx.model_info import read_onnx_info
from corkage.errors import LoadError, UsageError, short_repr
from corkage.formats.format import Place, VersionFiles
from corkage.formats.generative_files import gguf_parts, main_generative_file
from corkage.formats.task_files import find_task_files, has_export, text_fingerprints
from corkage.lifecycle.generative_loading import require_genai
from corkage.lifecycle.pulling.base_model import add_base_model_files, needs_base_model
from corkage.lifecycle.pulling.configuring import configure, gguf_task, task_of
from corkage.lifecycle.pulling.conversion import Conversion
from corkage.lifecycle.pulling.model_types import refuse_unservable
from corkage.lifecycle.pulling.own_files import carry_over, record_pulled_files, was_pulled_since
from corkage.lifecycle.pulling.source_files import shards_of, source_files
from corkage.lifecycle.pulling.staging import land, staging_for
from corkage.runtime.threads import run_blocking
from corkage.storage.hub_repository import HubRepository
from corkage.tasks.graph_file import GRAPH_FILE, read_task_graph, task_graph_text
from corkage.tasks.language.recipe import TOOL_TEMPLATE
from corkage.tasks.model_folder import CONFIG, DIFFUSION_INDEX, PREPROCESSOR, TOKENIZER

log = logging.getLogger(__name__)

_MOST_NAMES = 40


async def pull(server: ServerSettings, settings: ModelSettings, *, to_serve: bool) -> None:
    """Makes sure that `base_path` holds `source_model`. A folder that is there already needs no network."""
    target = Path(settings.base_path)
    # If the folder is a link, it stays one, and what it leads to is replaced.
    target = target.resolve() if target.is_symlink() else target
    if settings.overwrite_models or not _is_filled(target):
        began = time.time()
        repository = await run_blocking(lambda: HubRepository(str(settings.source_model)))
        async with staging_for(target) as staging:
            # Another server, or another entry, may have fetched it while this one waited.
            if not _is_filled(target) or (settings.overwrite_models and not was_pulled_since(target, began)):
                await _Pull(repository, server, settings, staging).fill(ready := staging / "ready", to_serve=to_serve)
                await run_blocking(lambda: record_pulled_files(ready))
                if target.exists():
                    await run_blocking(lambda: carry_over(target, ready))
                await land(ready, target)
                log.info("%s is in %s", settings.source_model, target)
                return
    if settings.gguf_filename and not (target / settings.gguf_filename).is_file():
        raise LoadError(f"{target} exists without {settings.gguf_filename}; to replace it, add --overwrite_models")
    log.info("Using %s as it was fetched and converted before; --overwrite_models does that again", target)
    # A server's flags win over the graph, so it need not write to a folder that may be read-only or shared.
    if not to_serve:
        configure(target, settings)


def _is_filled(folder: Path) -> bool:
    return any(folder.glob("[!.]*"))


def _input_file(task: Task) -> str:
    return PREPROCESSOR if task.takes_images else TOKENIZER


def _listed(names: list[str], most: int = _MOST_NAMES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class _Pull:
    """Downloads into a staging folder, and moves or converts what is needed from there."""

    def __init__(
        self, repository: HubRepository, server: ServerSettings, settings: ModelSettings, staging: Path
    ) -> None:
        self._repository, self._server, self._settings = repository, server, settings
        self._root, self._downloads = repository.root, staging / "downloads"
        self._text_files = list(text_fingerprints(Place(self._root)))

    async def fill(self, ready: Path, *, to_serve: bool) -> None:
        ready.mkdir()
        sources = source_files(self._root, with_code=self._settings.trust_remote_code)
        is_diffusion = DIFFUSION_INDEX in self._root.files()
        if self._settings.gguf_filename or not (has_export(self._root) or sources or is_diffusion):
            task = await self._fill_with_gguf(ready, to_serve)
        else:
            # The small files come first, since they may show that the large ones would be of no use.
            if not (is_diffusion or self._settings.task or CONFIG in self._text_files):
                raise self._without_task(f"has no {CONFIG} that could tell its task, so give --task")
            await self._download(self._text_files + [DIFFUSION_INDEX] * is_diffusion)
            if (task := task_of(self._downloads, self._settings)).is_generative and to_serve:
                require_genai(task)
            refuse_unservable(self._repository.source, self._downloads, task)
            if task is Task.EMBEDDINGS and needs_base_model(self._downloads, self._settings):
                source = self._repository.name, self._repository.commit
                self._move(await run_blocking(lambda: add_base_model_files(*source, self._downloads)), ready)
            await self._fill_with_model(ready, task, sources)
        configure(ready, self._settings_to_keep(task, to_serve))

    async def _fill_with_model(self, ready: Path, task: Task, sources: list[str]) -> None:
        exported = self._usable_export(task)
        wants_conversion = self._settings.weight_format or self._settings.extra_quantization_params
        if sources and (wants_conversion or not exported):
            conversion = Conversion(self._downloads, task, self._settings)
            await self._download(sources)
            await self._download(shards_of(sources, self._downloads, self._repository.paths))
            await conversion.run(ready)
            # The converter leaves some of these out, and its copy of a tokenizer does not always split text alike.
            # To the other files of a model that generates or takes images, it adds what serving them needs.
            keeps_all = not (task.is_generative or task.takes_images)
            self._move([path for path in self._text_files if path == TOKENIZER or keeps_all], ready)
            self._move([path for path in sources if path == TOOL_TEMPLATE], ready)
        elif exported:
            if wants_conversion:
                log.warning("%s has no PyTorch weights to convert, so it is taken as it is", self._repository.name)
            self._move(await self._download_export(exported), ready)
        else:
            lacking = "OpenVINO IR or PyTorch weights" if task.is_generative else _input_file(task)
            raise LoadError(f"{self._repository.name} has no {lacking}, which the task {task} needs")

    def _usable_export(self, task: Task) -> VersionFiles | None:
        if task.is_generative:
            is_usable = main_generative_file(self._root) or "openvino_model.xml" in self._root.files()
        else:
            is_usable = has_export(self._root) and _input_file(task) in self._text_files
        return find_task_files(Place(self._root)) if is_usable else None

    def _settings_to_keep(self, task: Task, to_serve: bool) -> ModelSettings:
        # Nobody looks into the cache, so flags that were kept there would come back unseen at the next start.
        # A config file keeps its settings itself.
        is_passing = to_serve and (self._server.config_path or not self._server.model_repository_path)
        settings = ModelSettings(name=self._settings.name) if is_passing else self._settings
        earlier = read_task_graph(Path(self._settings.base_path, GRAPH_FILE))
        settings = settings.model_copy(update={"task": task})
        return earlier.beneath(settings) if earlier and earlier.settings.task is task else settings

    async def _download_export(self, files: VersionFiles) -> list[str]:
        await self._download([path for path, _ in files.fingerprints])
        if files.main.lower().endswith(".onnx"):
            info = await run_blocking(lambda: read_onnx_info(self._downloads / files.main))
            files = find_task_files(Place(self._root, named={files.main: info.external_files})) or files
        await self._download(paths := [path for path, _ in files.fingerprints])
        return paths

    async def _fill_with_gguf(self, ready: Path, to_serve: bool) -> Task:
        offered = list(filter(is_gguf, self._repository.paths))
        name, wanted = self._repository.source, self._settings.gguf_filename
        if not offered and not wanted:
            raise self._without_task(
                "has no GGUF file, and neither weights at its top nor an export in openvino/ or onnx/"
            )
        parts = gguf_parts(offered, posixpath.normpath(wanted or offered[0]))
        if not parts or (not wanted and parts != offered):
            actual = f", not {short_repr(wanted)}" if wanted else ""
            # A split model is listed by its first part.
            firsts = [path for path in offered if path == gguf_parts(offered, path)[0]]
            raise UsageError(
                f"--gguf_filename must name a GGUF file of {name}{actual}: {_listed(firsts) or 'it has none'}"
            )
        self._settings.as_kind((task := gguf_task(self._settings)).kind.settings)
        if to_serve:
            require_genai(task)
        await self._download(parts)
        self._move(parts, ready)
        if "/" in parts[0]:
            # Without a graph that names it, a model is looked for only at the top of its folder.
            graph = task_graph_text(task, ModelSettings(name=self._settings.name), f"./{parts[0]}")
            (ready / GRAPH_FILE).write_text(graph)
        return task

    def _without_task(self, reason: str) -> LoadError:
        source, models = self._repository.source, list(filter(is_model_file, self._repository.paths))
        if not models:
            return LoadError(f"{source} {reason}")
        advice = f"To serve a model's tensors, give --model_name and --model_path hf://{source}/{models[0]}"
        return LoadError(f"{source} {reason}. {advice}. Its models are {_listed(models, 3)}")

    async def _download(self, paths: list[str]) -> None:
        await run_blocking(lambda: self._repository.download(paths, self._downloads))

    def _move(self, paths: list[str], ready: Path) -> None:
        for path in paths:
            (ready / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._downloads / path, ready / path)
