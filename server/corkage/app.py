"""The composition root, which the command line, its commands and the embedded `Server` all run."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from corkage.api.transport.auth import check_tls_files
from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import LOOPBACK, ServerSettings
from corkage.core.admin import Admin, Host
from corkage.core.service import Service
from corkage.engines.openvino.core import add_extension
from corkage.errors import ConfigError, LoadError
from corkage.lifecycle.repository import Repository
from corkage.workers.pool import WorkerPool
from corkage.workers.serving_process import ServingProcess

log = logging.getLogger(__name__)


class Application:
    """Joins a repository, which decides what to serve, to a host, which serves it.

    It touches nothing that belongs to the whole process, such as signals or logging, so several can run in one.
    """

    def __init__(self, settings: ServerSettings, model: ModelSettings | None) -> None:
        """Serves `model`, or else what the settings name. Raises ConfigError or LoadError."""
        _prepare_engines(settings)
        if settings.config_path:
            settings = settings.with_monitoring(read_config(JsonFile(settings.config_path)).monitoring)
        check_tls_files(settings)
        self._settings, self._model = settings, model
        self._host: Host = WorkerPool(settings, self.stop) if settings.workers > 1 else ServingProcess(settings)
        self.repository = Repository(settings, [ModelEntry(model)] if model else None, self._host)
        self.urls: list[str] = []
        self.is_stopping, self._is_ready = asyncio.Event(), False
        self._failure: Exception | None = None

    async def run(self, on_ready: Callable[[], None], *, waits_for_repairs: bool = True) -> None:
        """Serves until `stop` is called, and raises the failure that stopped it, if one did."""
        try:
            # The ports open before the models load, so that liveness probes pass during a long start.
            self.urls = await self._host.listen(Admin(self.repository, self._host))
            _note_loopback(self._settings)
            managing = asyncio.create_task(self._manage_models(on_ready, waits_for_repairs))
            await self.is_stopping.wait()
            managing.cancel()
            await self._host.drain()
            if self._is_ready and self._settings.drain_seconds:
                log.info("Not ready any more, and serving for another %g s", self._settings.drain_seconds)
                await asyncio.sleep(self._settings.drain_seconds)
            log.info("Stopping")
        finally:
            await self._host.stop()
            await self.repository.close()
        if self._failure:
            raise self._failure

    def stop(self, failure: Exception | None = None) -> None:
        self._failure = self._failure or failure
        self.is_stopping.set()

    async def _manage_models(self, on_ready: Callable[[], None], waits_for_repairs: bool) -> None:
        async def become_ready() -> None:
            if self._settings.strict_readiness and (unhealthy := self.repository.unhealthy_models()):
                if not waits_for_repairs:
                    raise self._load_error(unhealthy[0])
                log.warning("Not ready until these load: %s", ", ".join(unhealthy))
                while self.repository.unhealthy_models():
                    await asyncio.sleep(0.1)
            self._is_ready = True
            await self._host.become_ready()
            on_ready()

        try:
            await self.repository.start()
            if self._model and not self._may_yet_serve(self._model):
                raise self._load_error(self._model.name)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.repository.run_forever())
                await become_ready()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.stop(error)

    def _may_yet_serve(self, model: ModelSettings) -> bool:
        """As in OVMS, the one model of the flags has to load, unless its folder is still empty."""
        record = self.repository.records[model.name]
        is_empty = not record.statuses and not model.source_model and os.path.isdir(model.base_path)
        return bool(record.offered) or is_empty

    def _load_error(self, name: str) -> LoadError:
        return LoadError(f"Cannot load {name!r} - {'; '.join(map(str, self.repository.records[name].failures()))}")


@asynccontextmanager
async def without_ports(
    settings: ServerSettings, entries: Sequence[ModelEntry], *, probe_first: bool = False
) -> AsyncIterator[Service]:
    """Tries every model in this process, as a server with these settings would, and frees them afterwards."""
    _prepare_engines(settings)
    repository = Repository(settings, entries, host := ServingProcess(settings))
    host.answer_to(Admin(repository, host))
    try:
        await repository.start(probe_first=probe_first)
        await repository.climber.settle()
        yield host.service
    finally:
        await host.stop()
        await repository.close()


def _note_loopback(settings: ServerSettings) -> None:
    sides = {
        "REST": (settings.rest_port, settings.rest_bind_address),
        "gRPC": (settings.port, settings.grpc_bind_address),
    }
    closed = [name for name, (port, hosts) in sides.items() if port is not None and hosts == LOOPBACK]
    if closed and settings.is_open:
        log.info(
            "Listening only on loopback for %s, since there is no key. To let other machines in, set CORKAGE_API_KEY, "
            "or let anyone in with CORKAGE_BIND_ADDRESS=0.0.0.0",
            " and ".join(closed),
        )


def _prepare_engines(settings: ServerSettings) -> None:
    if settings.cache_dir:
        try:
            settings.cache_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--cache_dir {settings.cache_dir}: {error.strerror}") from None
    if settings.cpu_extension:
        add_extension(settings.cpu_extension)
