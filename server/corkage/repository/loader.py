"""Turns a recipe into a warm servable, beside the ones that are serving."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.errors import LoadError
from corkage.repository.plan import Recipe
from corkage.repository.storage.interface import Storage
from corkage.repository.trial import TrialProcess, trial_timeout
from corkage.servables.interface import Servable
from corkage.servables.loading import load_model
from corkage.servables.scheduler import BLOCKING_WORK

log = logging.getLogger(__name__)
Result = TypeVar("Result")


async def off_loop(work: Callable[[], Result]) -> Result:
    """For work that may block for minutes, and so must not take the few threads that decode requests."""
    return await asyncio.get_running_loop().run_in_executor(BLOCKING_WORK, work)


class Loader:
    def __init__(self, server: ServerSettings) -> None:
        self._server = server
        self._trial = TrialProcess(server)
        # Compiling uses every core and, for a while, twice a model's memory.
        self._one_at_a_time = asyncio.Lock()
        # Until something is served, a crash costs no request, and a trial would double the time to start.
        self.tries_first = False

    async def load(self, storage: Storage, recipe: Recipe) -> Servable:
        """Raises LoadError, whatever went wrong."""
        if fault := recipe.entry.fault or recipe.source.fault:
            raise LoadError(fault)
        settings = recipe.entry.settings
        try:
            path = await off_loop(lambda: storage.fetch(recipe.source))
            if self.tries_first:
                await self._trial.try_model(path, settings, await off_loop(lambda: trial_timeout(path)))
            async with self._one_at_a_time:
                return await off_loop(lambda: load_model(path, settings, self._server))
        except LoadError:
            raise
        except Exception as error:
            log.debug("Loading %r raised", settings.name, exc_info=True)
            raise LoadError(plain_message(error)) from None

    async def close(self) -> None:
        await self._trial.stop()
