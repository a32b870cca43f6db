"""Runs the server as a process of its own, until a signal stops it."""

import asyncio
import logging
import os
import signal
from typing import NoReturn

import uvloop

from corkage.app import Application
from corkage.cli.welcome import welcome
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, UsageError
from corkage.runtime.process import exit_at_once, freeze_heap, keep_scratch_files_in, tune_process

log = logging.getLogger(__name__)


def serve(settings: ServerSettings, model: ModelSettings | None) -> None:
    tune_process()
    keep_scratch_files_in(settings.cache_folder)
    uvloop.run(_run(Application(settings, model)))


async def _run(application: Application) -> NoReturn:
    def on_signal() -> None:
        if application.is_stopping.is_set():
            exit_at_once(1)
        application.stop()

    def on_ready() -> None:
        freeze_heap()
        log.info("%s", welcome(application.repository.records, application.urls))

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    try:
        await application.run(on_ready)
    except Exception as error:
        # Until the ports are open, a failure is a mistake in the flags, which the command line reports as such.
        if not application.urls:
            raise
        log.error("%s", error, exc_info=not isinstance(error, CorkageError))
        exit_at_once(os.EX_USAGE if isinstance(error, UsageError) else 1)
    exit_at_once(0)
