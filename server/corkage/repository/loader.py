"""Turns a recipe into a warm servable, beside the ones that are serving."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import Entry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ENGINE_SETTINGS, PYTHON_SETTINGS, ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.devices.cpu_budget import usable_cores
from corkage.engines.failures import plain_message
from corkage.engines.files import is_model_file
from corkage.errors import ConfigError, LoadError
from corkage.repository.blueprints import Builder, CodeBlueprint, GraphBlueprint
from corkage.repository.engine_selection import EngineSelector, Loaded
from corkage.repository.plan import Recipe
from corkage.repository.storage.interface import Storage
from corkage.repository.storage.locations import is_remote
from corkage.servables.graphs.from_pbtxt import translate_pbtxt
from corkage.servables.graphs.from_pipeline import translate_pipeline
from corkage.servables.interface import Servable
from corkage.servables.loading import ModelBlueprint
from corkage.servables.python.instance import Code, handler_kwargs
from corkage.servables.threads import off_loop

log = logging.getLogger(__name__)


class Needs(NamedTuple):
    """What a graph asks of the repository."""

    models: frozenset[str]
    subconfig: dict[str, Entry]


class Loader:
    def __init__(self, server: ServerSettings, builder: Builder) -> None:
        self._server, self._build = server, builder.build
        self._selector = EngineSelector(server, self._build_in_turn)
        # Compiling takes cores and, for a while, twice a model's memory. At start nothing else needs them.
        self._one_at_a_time, self._a_few_at_a_time = asyncio.Lock(), asyncio.Semaphore(min(usable_cores(), 4))
        # Until something is served, a crash costs no request, and a trial would double the time to start.
        self.tries_first = False

    async def load(self, storage: Storage, recipe: Recipe, provide: Callable[[Needs], Awaitable[None]]) -> Loaded:
        """Raises LoadError, whatever went wrong. `provide` returns once a graph's models have been tried."""
        if fault := recipe.entry.fault or recipe.source.fault:
            raise LoadError(fault)
        settings = recipe.entry.settings
        try:
            if not is_model_file(recipe.source.main):
                return Loaded(await self._load_code(storage, recipe, provide))
            _refuse(settings, PYTHON_SETTINGS, "a model file; nireq sets how many inferences run at once")
            path = await off_loop(lambda: storage.fetch(recipe.source))
            return await self._selector.load(path, settings, try_first=self.tries_first)
        except LoadError:
            raise
        except Exception as error:
            log.debug("Loading %r raised", settings.name, exc_info=True)
            raise LoadError(plain_message(error)) from None

    async def _build_in_turn(self, blueprint: ModelBlueprint) -> Servable:
        async with self._one_at_a_time if self.tries_first else self._a_few_at_a_time:
            return await self._build(blueprint)

    async def _load_code(
        self, storage: Storage, recipe: Recipe, provide: Callable[[Needs], Awaitable[None]]
    ) -> Servable:
        entry, source = recipe
        settings = entry.settings
        if is_remote(settings.base_path) and not settings.trust_remote_code:
            raise LoadError(f'{source.main} is code from remote storage; to run it, set "trust_remote_code": true')
        _refuse(settings, ENGINE_SETTINGS, "Python code or a graph; set it on the models that they use")
        path = await off_loop(lambda: storage.fetch(source))
        # The stamps' paths start where the main file's does.
        root = str(path).removesuffix(source.main)
        files = [os.path.abspath(os.path.join(root, name)) for name, _ in source.stamps if name.endswith(".py")]
        sources = await off_loop(lambda: {file: Path(file).read_bytes() for file in files})

        if source.main.endswith(".py"):
            path = Path(os.path.abspath(path))
            code = Code(path, sources, handler_kwargs(settings.name, path, [], []))
            return await self._build(CodeBlueprint(settings, code))
        if entry.pipeline:
            graph, subconfig = translate_pipeline(entry.pipeline, Path(settings.base_path)), {}
        else:
            graph = await off_loop(lambda: translate_pbtxt(path))
            subconfig = await off_loop(lambda: self._read_subconfig(path, settings))
        await provide(Needs(frozenset(graph.models), subconfig))
        return await self._build(GraphBlueprint(settings, graph, sources))

    def _read_subconfig(self, graph: Path, settings: ModelSettings) -> dict[str, Entry]:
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
            return read_config(JsonFile(path)).require_sound().entries
        except ConfigError as error:
            raise LoadError(str(error)) from None

    async def rest(self) -> None:
        await self._selector.trial.rest()

    async def close(self) -> None:
        await self._selector.trial.stop()


def _refuse(settings: ModelSettings, keys: tuple[str, ...], what: str) -> None:
    defaults = ModelSettings(name=settings.name)
    if changed := [key for key in keys if getattr(settings, key) != getattr(defaults, key)]:
        raise LoadError(f"{changed[0]} does not apply to {what}")
