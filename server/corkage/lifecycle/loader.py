"""Turns a version's spec into a warm servable, beside the ones that are serving."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import Config, read_config
from corkage.config.json_files import JsonFile
from corkage.config.kind_settings import GraphSettings, TensorSettings
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.triton_config import TRITON_CONFIG
from corkage.devices.cpu_budget import usable_cores
from corkage.engines.failures import as_load_error
from corkage.engines.onnx.model_info import OnnxModelInfo
from corkage.errors import ConfigError, LoadError, UnreadableModel
from corkage.formats.code_files import GRAPH
from corkage.formats.format import TaskSource, VersionFiles
from corkage.lifecycle.data_files import DataFiles
from corkage.lifecycle.dependencies import GraphDependencies
from corkage.lifecycle.engine_selector import EngineSelector, Placed
from corkage.lifecycle.generative_loading import start_generative_model
from corkage.lifecycle.library_loading import is_trusted, library_code
from corkage.lifecycle.load_basis import LoadBasis
from corkage.lifecycle.load_log import LoadLog
from corkage.lifecycle.model_process import ModelProcess
from corkage.lifecycle.plan import VersionSpec
from corkage.lifecycle.task_loading import plan_task, serves_task
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import Graph
from corkage.servables.graphs.from_pbtxt import translate_pbtxt
from corkage.servables.graphs.from_pipeline import translate_pipeline
from corkage.servables.loading import ModelLoadSpec, read_labels
from corkage.servables.python.instance import Code, handler_kwargs
from corkage.serving.load_spec import CodeLoadSpec, GraphLoadSpec, LoadSpec, Placement
from corkage.serving.records import LoadedVersion
from corkage.storage.interface import is_remote
from corkage.storage.loaded_files import LoadedFiles

log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """What a model's reconciler gives to one load."""

    # This blocks while it brings the files to the local disk, and gives the main one.
    fetch: Callable[[], Path]
    version: int
    spec: VersionSpec
    # These were read by the code that is to be replaced.
    data_files: DataFiles | None
    # This server has loaded the very same spec before, so it is known not to crash the engine.
    is_proven: bool


class Fetched(NamedTuple):
    """A version's main file on the local disk."""

    path: Path
    onnx_info: OnnxModelInfo | None

    @property
    def weight_files(self) -> list[str]:
        """Only reading a model shows which files hold its weights."""
        return self.onnx_info.external_files if self.onnx_info else []


class Loader:
    """Fetches a version's files, decides what to build from them, and has the placement build it."""

    def __init__(self, server: ServerSettings, placement: Placement) -> None:
        self._server, self._placement, self._ids = server, placement, count()
        self.selector = EngineSelector(server, self._place_in_turn)
        # Compiling takes cores and, for a while, twice a model's memory. At start nothing else needs them.
        self._one_at_a_time, self._a_few_at_a_time = asyncio.Lock(), asyncio.Semaphore(min(usable_cores(), 4))
        # These are by the id of their load. The first holds what has to be closed once its servable has been freed.
        self._resources: dict[int, AsyncExitStack] = {}
        self.data_files: dict[int, DataFiles] = {}
        self.bases: dict[int, LoadBasis] = {}
        # This is set when a model has been loaded whose quicker precisions are still to be tried.
        self.awaits_ladder = asyncio.Event()
        self._onnx_infos: dict[tuple[str, int], tuple[VersionFiles, OnnxModelInfo]] = {}
        self.log = LoadLog(fast_precision=server.fast_precision)
        # Until something is served, a crash costs no request, and a probe would double the time to start.
        self.is_serving = self.probe_before_load = False

    async def end_start(self) -> None:
        self.is_serving = self.probe_before_load = True
        await self.selector.probe.end_start()

    async def read_graph(self, attempt: Attempt) -> tuple[Graph, GraphDependencies] | tuple[None, None]:
        """The first step of every load. It checks the settings, and reads the version's graph if it is one."""
        entry, source = attempt.spec
        settings = entry.settings
        if problem := entry.error or source.error:
            raise LoadError(problem)
        if not (source.format and source.runs_in_python):
            # Which task it is, if any, shows only in the files.
            if not source.task:
                settings.as_kind(TensorSettings)
            return None, None
        if source.format.runs_code and not is_trusted(settings):
            raise LoadError(f'{source.main} is code from remote storage; to run it, set "trust_remote_code": true')
        if source.format is not GRAPH:
            settings.as_kind(source.format.settings)
            return None, None
        settings.as_kind(GraphSettings)
        subconfig = Config()
        with as_load_error():
            if entry.pipeline:
                graph = translate_pipeline(entry.pipeline, Path(settings.base_path))
            else:
                path = await run_blocking(attempt.fetch)
                graph, subconfig = await run_blocking(lambda: (translate_pbtxt(path), self._subconfig(path, settings)))
        graph.warnings += subconfig.warnings
        return graph, GraphDependencies(frozenset(graph.models), subconfig.entries)

    async def fetch(self, attempt: Attempt) -> Fetched:
        with as_load_error():
            path = await run_blocking(attempt.fetch)
            return Fetched(path, await self._onnx_info(attempt, path))

    async def load(self, attempt: Attempt, fetched: Fetched, graph: Graph | None) -> LoadedVersion:
        """Raises LoadError, whatever went wrong."""
        entry, source = attempt.spec
        settings = entry.settings
        async with AsyncExitStack() as resources:
            with as_load_error():
                has_task = await run_blocking(lambda: serves_task(source.task, fetched.path))
                if source.task and has_task:
                    settings, placed = await self._load_task(attempt, fetched, source.task, resources)
                elif source.format and (handler := source.format.handler):
                    code = await library_code(
                        handler, _files_of(fetched.path, source), settings, self._server, resources
                    )
                    placed = await self._place(CodeLoadSpec(settings, code))
                elif not source.runs_code:
                    settings.as_kind(TensorSettings)
                    placed = await self._load_model(attempt, fetched, settings, None)
                else:
                    placed = await self._load_code(attempt, fetched.path, graph, resources)
            loaded = LoadedVersion(placed.id, attempt.version, settings, placed.info, placed.verification)
            if (basis := placed.basis) and (basis.judged_in or basis.ladder_file):
                self.bases[placed.id] = basis
                loaded = loaded._replace(is_spot_checked=bool(basis.judged_in), ladder=basis.ladder)
                if basis.ladder_file and not basis.ladder:
                    self.awaits_ladder.set()
            self._resources[placed.id] = resources.pop_all()
        return loaded

    async def unload(self, loaded: LoadedVersion) -> None:
        self.bases.pop(loaded.id, None)
        async with self._resources.pop(loaded.id):
            await self._placement.unload(loaded.id)

    async def close(self) -> None:
        await asyncio.gather(self.selector.probe.stop(), *(each.aclose() for each in self._resources.values()))
        await run_blocking(self.selector.copies.close)

    async def _load_task(
        self, attempt: Attempt, fetched: Fetched, task: TaskSource, resources: AsyncExitStack
    ) -> tuple[ModelSettings, Placed]:
        (entry, source), path = attempt.spec, fetched.path
        try:
            settings, recipe = await run_blocking(lambda: plan_task(source, path, entry.settings, self._server))
            if recipe:
                placed = await self._load_model(attempt, fetched, settings, recipe)
            else:
                placed = await self._load_generative(source, path, settings, resources)
        except LoadError as error:
            if task.is_implied:
                raise LoadError(f"{error}. To serve its tensors and no task, point base_path at {path.name}") from None
            raise
        placed.info.warnings.extend(task.graph.warnings if task.graph else ())
        return settings, placed

    async def _load_generative(
        self, source: VersionFiles, path: Path, settings: ModelSettings, resources: AsyncExitStack
    ) -> Placed:
        # The process does not read a task's graph, whose path on disk has another root than those of the model's files.
        names = [name for name, _ in source.fingerprints if not name.endswith(".pbtxt")]
        files = [_root_of(path, source) / name for name in names]
        process = ModelProcess(settings.name, LoadedFiles(files, is_download=is_remote(settings.base_path)))
        resources.push_async_callback(process.close)
        async with self._turn():
            spec = await start_generative_model(process, path, settings, self._server)
        return await self._place(spec)

    async def _load_model(self, attempt: Attempt, fetched: Fetched, settings: ModelSettings, recipe: object) -> Placed:
        (entry, source), (path, onnx_info) = attempt.spec, fetched
        root = _root_of(path, source)
        label_files = entry.triton.label_files.items()
        labels = await run_blocking(lambda: {output: read_labels(root / name) for output, name in label_files})
        probe_first = self.probe_before_load and not attempt.is_proven
        load = partial(self.selector.load, path, onnx_info, labels, recipe, probe_first=probe_first)

        if settings.task or not entry.triton.batching:
            return await load(settings)
        try:
            return await load(settings.model_copy(update={"dynamic_batching": entry.triton.batching}))
        except UnreadableModel:
            raise
        except LoadError as error:
            # Triton merges requests in ways that Corkage cannot, and the model is of use without that.
            warning = f"dynamic_batching in {TRITON_CONFIG} has no effect: {error}"
        placed = await load(settings)
        placed.info.warnings.append(warning)
        return placed

    async def _onnx_info(self, attempt: Attempt, path: Path) -> OnnxModelInfo | None:
        """Reading it takes a third of a load, so it is kept for a model that will be loaded again and again."""
        settings, source = attempt.spec.entry.settings, attempt.spec.source
        key = settings.name, attempt.version
        if attempt.is_proven and (known := self._onnx_infos.get(key)) and known[0] == source:
            return known[1]
        onnx_info = await self.selector.onnx_info(path, settings)
        # A rewritten model would keep all its weights in memory.
        if onnx_info and settings.may_sleep and not onnx_info.rewritten:
            self._onnx_infos[key] = source, onnx_info
        return onnx_info

    async def _load_code(self, attempt: Attempt, path: Path, graph: Graph | None, resources: AsyncExitStack) -> Placed:
        (entry, source), settings = attempt.spec, attempt.spec.entry.settings
        files = [os.path.abspath(_root_of(path, source) / name) for name, _ in source.fingerprints]
        sources = await run_blocking(lambda: {file: Path(file).read_bytes() for file in files if file.endswith(".py")})
        # The files of a download need no journal, since all of them are watched where they came from.
        data_files = None if is_remote(settings.base_path) else DataFiles(self.data_files.values())
        if data_files:
            resources.callback(data_files.close)
        journal, path = data_files.journal if data_files else None, Path(os.path.abspath(path))
        code = Code(path, sources, handler_kwargs(settings.name, path, [], []), journal)
        spec = GraphLoadSpec(settings, graph, sources, journal) if graph else CodeLoadSpec(settings, code)
        placed = await self._place(spec)
        if data_files:
            self.data_files[placed.id] = data_files
            resources.callback(self.data_files.pop, placed.id)
            # The server itself may have read the code and the config meanwhile, in the handler's folder.
            data_files.take_fingerprints([*files, os.path.abspath(self._server.config_path or "")], attempt.data_files)
        if settings.dynamic_batching is None and entry.triton.batching:
            placed.info.warnings.append(f"dynamic_batching in {TRITON_CONFIG} has no effect on Python code")
        return placed

    async def _place_in_turn(self, spec: ModelLoadSpec) -> Placed:
        async with self._turn():
            return await self._place(spec)

    def _turn(self) -> asyncio.Lock | asyncio.Semaphore:
        return self._one_at_a_time if self.probe_before_load else self._a_few_at_a_time

    async def _place(self, spec: LoadSpec) -> Placed:
        load_id = next(self._ids)
        try:
            return Placed(load_id, await self._placement.load(load_id, spec))
        except BaseException:
            await asyncio.shield(self._placement.unload(load_id))
            raise

    def _subconfig(self, graph: Path, settings: ModelSettings) -> Config:
        depth = len(Path(settings.graph_path).parts) - 1
        folder = Path(settings.base_path) if os.path.isabs(settings.graph_path) else graph.parents[depth]
        path, fallback, main = folder / settings.subconfig, folder / "config.json", self._server.config_path
        if not path.exists():
            if "subconfig" in settings.model_fields_set:
                return Config(warnings=[f"its subconfig {path} does not exist, and so brings no models"])
            # A config.json beside the graph may as well be the server's own, or a transformer's.
            if (
                not fallback.exists()
                or (main and fallback.samefile(main))
                or not JsonFile(fallback).mentions("model_config_list")
            ):
                return Config()
            path = fallback
        try:
            return read_config(JsonFile(path), self._server.hub_folder).require_valid()
        except ConfigError as error:
            raise LoadError(str(error)) from None


def _files_of(main_file: Path, source: VersionFiles) -> list[Path]:
    """The main one comes first."""
    return [main_file, *(_root_of(main_file, source) / name for name, _ in source.fingerprints)]


def _root_of(main_file: Path, source: VersionFiles) -> Path:
    """The folder that the paths of a version's files are relative to."""
    return Path(str(main_file).removesuffix(source.main))
