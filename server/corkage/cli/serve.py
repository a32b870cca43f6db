"""Wires the server together, and runs it until a signal stops it."""

import asyncio
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

import uvloop

from corkage import __version__
from corkage.api.credentials import ApiKey, check_tls_files
from corkage.api.listeners import Listeners, Sockets
from corkage.cli.welcome import welcome
from corkage.config.config_file import Entry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.openvino.core import add_extension
from corkage.errors import ConfigError
from corkage.processes import allow_many_files, keep_freed_memory, return_freed_memory
from corkage.repository.manager import Repository
from corkage.servables.in_flight import IN_FLIGHT
from corkage.service import Service
from corkage.telemetry import traces

log = logging.getLogger(__name__)


def serve(settings: ServerSettings, model: ModelSettings | None) -> int:
    keep_freed_memory()
    allow_many_files()
    if settings.cache_dir:
        try:
            settings.cache_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--cache_dir {settings.cache_dir}: {error.strerror}") from None
    if settings.cpu_extension:
        add_extension(settings.cpu_extension)
    uvloop.run(_serve(settings, model))
    return 0


async def _serve(settings: ServerSettings, model: ModelSettings | None) -> NoReturn:
    key = ApiKey.of(settings)
    check_tls_files(settings)
    repository = Repository(settings, [Entry(model)] if model else None)
    if settings.config_path:
        settings = settings.with_monitoring(read_config(JsonFile(settings.config_path)).monitoring)
    traces.configure_traces(__version__)
    IN_FLIGHT.limit = settings.max_bytes_in_flight
    service = Service(repository.catalog, repository, settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, _stop, service)

    # Ports open before models load, so that liveness probes pass during a long start.
    sockets = Sockets.of(settings)
    addresses = sockets.urls(secure=bool(settings.tls_cert))
    listeners = Listeners(service, sockets, key)
    await listeners.start()

    managing = asyncio.create_task(_manage_models(service, repository, model, addresses))
    await service.stopping.wait()
    failed = managing.done() and not managing.result()
    managing.cancel()
    listeners.drain()
    if service.started.is_set() and settings.drain_seconds:
        log.info("Not ready any more, and serving for another %g s", settings.drain_seconds)
        await asyncio.sleep(settings.drain_seconds)
    log.info("Stopping")
    await listeners.stop()
    await repository.close()
    if traces.tracer:
        traces.tracer.close()
    _exit(int(failed))


async def _manage_models(
    service: Service, repository: Repository, model: ModelSettings | None, addresses: list[str]
) -> bool:
    """False if the server cannot go on."""
    try:
        await repository.start()
        if model and not _may_yet_serve(service, model):
            service.stopping.set()
            return False
        return_freed_memory()
        # What exists by now stays, so collections need not walk it again. That keeps their pauses short.
        gc.freeze()
        await asyncio.gather(_become_ready(service, repository, addresses), repository.poll_forever())
    except Exception:
        log.exception("Managing the models failed")
        service.stopping.set()
        return False
    return True


async def _become_ready(service: Service, repository: Repository, addresses: list[str]) -> None:
    if service.settings.strict_readiness and (missing := repository.not_yet_sound()):
        log.warning("Not ready until these load: %s", ", ".join(missing))
        while repository.not_yet_sound():
            await asyncio.sleep(0.1)
    service.started.set()
    log.info("%s", welcome(service.catalog, addresses))


def _may_yet_serve(service: Service, model: ModelSettings) -> bool:
    """As in OVMS, the one model of the flags has to load, unless its folder is still empty."""
    listing = service.catalog.listings[model.name]
    return bool(listing.instances) or (not listing.statuses and os.path.isdir(model.base_path))


def _stop(service: Service) -> None:
    if service.stopping.is_set():
        _exit(1)
    service.stopping.set()


def _exit(code: int) -> NoReturn:
    """An ordinary exit would wait for threads that cannot be interrupted, such as a download or a compilation."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)
