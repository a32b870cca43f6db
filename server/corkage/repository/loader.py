"""Turns a recipe into a warm servable, beside the ones that are serving."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ENGINE_SETTINGS, PYTHON_SETTINGS, ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.triton_config import TRITON_CONFIG
from corkage.devices.cpu_budget import usable_cores
from corkage.engines.failures import plain_message
from corkage.engines.files import is_model_file
from corkage.errors import ConfigError, LoadError, UnreadableModel
from corkage.repository.data_files import DataFiles
from corkage.repository.engine_selector import STRICT_REFUSAL, EngineSelector, Loaded
from corkage.repository.load_spec import Builder, CodeLoadSpec, GraphLoadSpec
from corkage.repository.plan import VersionSpec
from corkage.repository.storage.interface import Storage, VersionFiles
from corkage.repository.storage.locations import is_remote
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.from_pbtxt import translate_pbtxt
from corkage.servables.graphs.from_pipeline import translate_pipeline
from corkage.servables.interface import Servable
from corkage.servables.loading import ModelLoadSpec, OutputLabels, read_labels
from corkage.servables.python.instance import Code, handler_kwargs

log = logging.getLogger(__name__)


class GraphDependencies(NamedTuple):
    """What a graph asks of the repository."""

    models: frozenset[str]
    subconfig: dict[str, ModelEntry]


class Attempt(NamedTuple):
    """What a model's rollout gives to one load."""

    storage: Storage
    spec: VersionSpec
    # Returns once a graph's models have been tried.
    provide: Callable[[GraphDependencies], Awaitable[None]]
    # The files that the model was thought to name when the recipe was made.
    named_files: Sequence[str]
    # Those of the instance that is to be replaced.
    data_files: DataFiles | None


class NamesOtherFiles(Exception):
    """The recipe has to be made again, since only reading a model shows which files hold its weights."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


class Loader:
    def __init__(self, server: ServerSettings, builder: Builder) -> None:
        self._server, self._build = server, builder.build
        self._selector = EngineSelector(server, self._build_in_turn)
        # Compiling takes cores and, for a while, twice a model's memory. At start nothing else needs them.
        self._one_at_a_time, self._a_few_at_a_time = asyncio.Lock(), asyncio.Semaphore(min(usable_cores(), 4))
        # Until something is served, a crash costs no request, and a trial would double the time to start.
        self.probe_before_load = False

    async def load(self, attempt: Attempt) -> Loaded:
        """Raises NamesOtherFiles, or else LoadError, whatever went wrong."""
        spec = attempt.spec
        if problem := spec.entry.error or spec.source.error:
            raise LoadError(problem)
        settings = spec.entry.settings
        try:
            return await (self._load_model if is_model_file(spec.source.main) else self._load_code)(attempt)
        except (LoadError, NamesOtherFiles):
            raise
        except Exception as error:
            log.debug("Loading %r raised", settings.name, exc_info=True)
            raise LoadError(plain_message(error)) from None

    async def _load_model(self, attempt: Attempt) -> Loaded:
        entry, source = attempt.spec
        _refuse(entry.settings, PYTHON_SETTINGS, "a model file; nireq sets how many inferences run at once")
        path = await run_blocking(lambda: attempt.storage.fetch(source))
        onnx_info = await self._selector.onnx_info(path, entry.settings)
        if onnx_info and onnx_info.external_files != list(attempt.named_files):
            raise NamesOtherFiles(onnx_info.external_files)
        labels, warnings = await run_blocking(
            lambda: _read_label_files(_root_of(path, source), entry.triton.label_files)
        )

        loaded = None
        if batching := entry.triton.batching:
            # Triton merges requests in ways that Corkage cannot, and the model is of use without that.
            verify = "off" if entry.settings.verify == "off" else "strict"
            batched = entry.settings.model_copy(update={"dynamic_batching": batching, "verify": verify})
            try:
                loaded = await self._selector.load(path, onnx_info, batched, labels, try_first=self.probe_before_load)
            except UnreadableModel:
                raise
            except LoadError as error:
                warnings.append(
                    f"dynamic_batching in {TRITON_CONFIG} has no effect: {error}".replace(STRICT_REFUSAL, "")
                )
        loaded = loaded or await self._selector.load(
            path, onnx_info, entry.settings, labels, try_first=self.probe_before_load
        )
        loaded.servable.warnings += warnings
        return loaded

    async def _build_in_turn(self, load_spec: ModelLoadSpec) -> Servable:
        async with self._one_at_a_time if self.probe_before_load else self._a_few_at_a_time:
            return await self._build(load_spec)

    async def _load_code(self, attempt: Attempt) -> Loaded:
        entry, source = attempt.spec
        settings = entry.settings
        if is_remote(settings.base_path) and not settings.trust_remote_code:
            raise LoadError(f'{source.main} is code from remote storage; to run it, set "trust_remote_code": true')
        _refuse(settings, ENGINE_SETTINGS, "Python code or a graph; set it on the models that they use")
        path = await run_blocking(lambda: attempt.storage.fetch(source))
        files = [os.path.abspath(_root_of(path, source) / name) for name, _ in source.fingerprints]
        sources = await run_blocking(lambda: {file: Path(file).read_bytes() for file in files if file.endswith(".py")})
        # All files of a download are watched where they came from.
        if is_remote(settings.base_path):
            return Loaded(await self._start_code(attempt, path, sources, None))

        data_files = await run_blocking(DataFiles)
        try:
            servable = await self._start_code(attempt, path, sources, data_files.journal)
            # The server itself may have read these meanwhile, in the handler's folder.
            ignored = [*files, os.path.abspath(self._server.config_path or "")]
            data_files.take_fingerprints(ignored, attempt.data_files)
        except BaseException:
            data_files.close()
            raise
        if settings.dynamic_batching is None and entry.triton.batching:
            servable.warnings.append(f"dynamic_batching in {TRITON_CONFIG} has no effect on Python code")
        return Loaded(servable, data_files=data_files)

    async def _start_code(
        self, attempt: Attempt, path: Path, sources: dict[str, bytes], journal: str | None
    ) -> Servable:
        entry, source = attempt.spec
        settings = entry.settings
        if source.main.endswith(".py"):
            path = Path(os.path.abspath(path))
            code = Code(path, sources, handler_kwargs(settings.name, path, [], []), journal)
            return await self._build(CodeLoadSpec(settings, code))
        if entry.pipeline:
            graph, subconfig = translate_pipeline(entry.pipeline, Path(settings.base_path)), {}
        else:
            graph = await run_blocking(lambda: translate_pbtxt(path))
            subconfig = await run_blocking(lambda: self._read_subconfig(path, settings))
        await attempt.provide(GraphDependencies(frozenset(graph.models), subconfig))
        return await self._build(GraphLoadSpec(settings, graph, sources, journal))

    def _read_subconfig(self, graph: Path, settings: ModelSettings) -> dict[str, ModelEntry]:
        depth = len(Path(settings.graph_path).parts) - 1
        folder = Path(settings.base_path) if os.path.isabs(settings.graph_path) else graph.parents[depth]
        path, fallback, main = folder / settings.subconfig, folder / "config.json", self._server.config_path
        if not path.exists() and "subconfig" not in settings.model_fields_set:
            # It may as well be the server's own, or a transformer's.
            if (
                not fallback.exists()
                or (main and fallback.samefile(main))
                or b"model_config_list" not in fallback.read_bytes()
            ):
                return {}
            path = fallback
        try:
            return read_config(JsonFile(path)).require_valid().entries
        except ConfigError as error:
            raise LoadError(str(error)) from None

    async def rest(self) -> None:
        await self._selector.probe.rest()

    async def close(self) -> None:
        await self._selector.probe.stop()


def _read_label_files(root: Path, names: dict[str, str]) -> tuple[OutputLabels, list[str]]:
    """Those that can be read, and a warning for each of the others."""
    labels, warnings = {}, []
    for output, name in names.items():
        try:
            labels[output] = read_labels(root / name)
        except UnreadableModel as error:
            warnings.append(f"the output {output!r} has no labels: {error}")
    return labels, warnings


def _root_of(main_file: Path, source: VersionFiles) -> Path:
    """Where the paths of the source's stamps start."""
    return Path(str(main_file).removesuffix(source.main))


def _refuse(settings: ModelSettings, keys: tuple[str, ...], what: str) -> None:
    defaults = ModelSettings(name=settings.name)
    if changed := [key for key in keys if getattr(settings, key) != getattr(defaults, key)]:
        raise LoadError(f"{changed[0]} does not apply to {what}")
