"""Wires the server together, and runs it until a signal stops it."""

import asyncio
import gc
import logging
import os
import signal
from typing import NoReturn

import uvloop

from corkage import __version__
from corkage.api.listeners import Listeners, Sockets
from corkage.api.transport.auth import ApiKey, check_tls_files
from corkage.api.transport.sockets import reserve
from corkage.cli.welcome import welcome
from corkage.config.config_file import ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.core.service import Service
from corkage.engines.openvino.core import add_extension
from corkage.errors import ConfigError
from corkage.repository.manager import Repository
from corkage.runtime.process import exit_at_once, return_freed_memory, tune_process
from corkage.telemetry.traces import configure_traces
from corkage.tensors.shared_memory import SharedMemoryRegistry
from corkage.workers.pool import WorkerPool

log = logging.getLogger(__name__)


def serve(settings: ServerSettings, model: ModelSettings | None) -> int:
    tune_process()
    if settings.cache_dir:
        try:
            settings.cache_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--cache_dir {settings.cache_dir}: {error.strerror}") from None
    if settings.cpu_extension:
        add_extension(settings.cpu_extension)
    if settings.config_path:
        settings = settings.with_monitoring(read_config(JsonFile(settings.config_path)).monitoring)
    check_tls_files(settings)
    configure_traces(__version__)

    async def run() -> None:
        await _Server(settings, model).run()

    uvloop.run(run())
    return 0


class _Server:
    def __init__(self, settings: ServerSettings, model: ModelSettings | None) -> None:
        self._settings, self._model = settings, model
        self._stopping, self._is_ready, self._has_failed = asyncio.Event(), False, False
        key, entries = ApiKey.of(settings), [ModelEntry(model)] if model else None
        pool = WorkerPool(settings, entries, key) if settings.workers > 1 else None
        self._repository = repository = pool.repository if pool else Repository(settings, entries)
        sockets = Sockets.of(settings)
        self._urls = sockets.urls(secure=bool(settings.tls_cert))
        # Each worker opens its own, and until then no other server may take the ports.
        self._reservations = [reserve(listener) for side in sockets for listener in side] if pool else []
        regions = SharedMemoryRegistry(allowed=settings.allow_shared_memory)
        self._front = pool or Listeners(Service(repository.registry, repository, regions, settings), sockets, key)

    async def run(self) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        # Ports open before models load, so that liveness probes pass during a long start.
        await self._front.start()
        managing = asyncio.create_task(self._manage_models())
        await self._stopping.wait()
        managing.cancel()
        await self._front.drain()
        if self._is_ready and self._settings.drain_seconds:
            log.info("Not ready any more, and serving for another %g s", self._settings.drain_seconds)
            await asyncio.sleep(self._settings.drain_seconds)
        log.info("Stopping")
        await self._front.stop()
        await self._repository.close()
        exit_at_once(int(self._has_failed))

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            exit_at_once(1)
        self._stopping.set()

    async def _manage_models(self) -> None:
        try:
            await self._repository.start()
            if self._may_yet_serve():
                return_freed_memory()
                # What exists by now stays, so collections need not walk it again. That keeps their pauses short.
                gc.freeze()
                await asyncio.gather(self._become_ready(), self._repository.poll_forever())
                return
        except Exception:
            log.exception("Managing the models failed")
        self._has_failed = True
        self._stopping.set()

    async def _become_ready(self) -> None:
        if self._settings.strict_readiness and (missing := self._repository.unhealthy_models()):
            log.warning("Not ready until these load: %s", ", ".join(missing))
            while self._repository.unhealthy_models():
                await asyncio.sleep(0.1)
        self._is_ready = True
        await self._front.become_ready()
        log.info("%s", welcome(self._repository.registry, self._urls))

    def _may_yet_serve(self) -> bool:
        """As in OVMS, the one model of the flags has to load, unless its folder is still empty."""
        if not self._model:
            return True
        record = self._repository.registry.records[self._model.name]
        return bool(record.instances) or (not record.statuses and os.path.isdir(self._model.base_path))
