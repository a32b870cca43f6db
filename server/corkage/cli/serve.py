"""Wires the server together, and runs it until a signal stops it."""

import asyncio
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

import uvloop

from corkage.api.credentials import ApiKey, check_tls_files
from corkage.api.grpc.server import GrpcServer
from corkage.api.rest.server import RestServer
from corkage.api.sockets import address_of, bind
from corkage.cli.welcome import welcome
from corkage.config.config_file import Entry
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.openvino.core import add_extension
from corkage.errors import ConfigError
from corkage.processes import allow_many_files, keep_freed_memory, return_freed_memory
from corkage.repository.manager import Repository
from corkage.service import Service

log = logging.getLogger(__name__)

# How long accepted requests get to finish. Kubernetes kills after 30 s.
_GRACE_SECONDS = 25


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
    service = Service(Repository(settings, [Entry(model)] if model else None), settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, _stop, service)

    # Ports open before models load, so that liveness probes pass during a long start.
    rest = bind(settings.rest_bind_address, settings.rest_port, "--rest_port") if settings.rest_port else []
    grpc = bind(settings.grpc_bind_address, settings.port, "--port") if settings.port else []
    secure = "s" if settings.tls_cert else ""
    addresses = [
        f"{scheme}{secure}://{address_of(each)}"
        for scheme, sockets in (("http", rest), ("grpc", grpc))
        for each in sockets
    ]
    servers: list[RestServer | GrpcServer] = [RestServer(service, rest, key)] if rest else []
    servers += [GrpcServer(service, grpc, key)] if grpc else []
    for server in servers:
        await server.start()

    managing = asyncio.create_task(_manage_models(service, model, addresses))
    await service.stopping.wait()
    failed = managing.done() and not managing.result()
    managing.cancel()
    if service.started.is_set() and settings.drain_seconds:
        log.info("Not ready any more, and serving for another %g s", settings.drain_seconds)
        await asyncio.sleep(settings.drain_seconds)
    service.started.set()
    log.info("Stopping")
    await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in servers))
    await service.repository.close()
    _exit(int(failed))


async def _manage_models(service: Service, model: ModelSettings | None, addresses: list[str]) -> bool:
    """False if the server cannot go on."""
    try:
        await service.repository.start()
        if model and not _may_yet_serve(service, model):
            service.stopping.set()
            return False
        return_freed_memory()
        # What exists by now stays, so collections need not walk it again. That keeps their pauses short.
        gc.freeze()
        await asyncio.gather(_become_ready(service, addresses), service.repository.poll_forever())
    except Exception:
        log.exception("Managing the models failed")
        service.stopping.set()
        return False
    return True


async def _become_ready(service: Service, addresses: list[str]) -> None:
    if service.settings.strict_readiness and (missing := service.repository.not_yet_sound()):
        log.warning("Not ready until these load: %s", ", ".join(missing))
        while service.repository.not_yet_sound():
            await asyncio.sleep(0.1)
    service.started.set()
    log.info("%s", welcome(service.repository.catalog, addresses))


def _may_yet_serve(service: Service, model: ModelSettings) -> bool:
    """As in OVMS, the one model of the flags has to load, unless its folder is still empty."""
    listing = service.repository.catalog.listings[model.name]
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
