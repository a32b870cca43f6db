"""Fetches a name's `source_model` before its folder is looked at."""

import math
import os
from collections.abc import Hashable

from corkage.config.config_file import ModelEntry
from corkage.config.hub_settings import PULL_SETTINGS
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError
from corkage.runtime.back_off import BackOff
from corkage.storage.interface import StorageError

_LONGEST_BACK_OFF_SECONDS = 300


class HubSource:
    def __init__(self, server: ServerSettings) -> None:
        self._server, self._back_off = server, BackOff(_LONGEST_BACK_OFF_SECONDS)
        self._fetched: Hashable = None
        self._failure: tuple[ModelEntry, StorageError] | None = None

    async def fetch(self, entry: ModelEntry | None, *, force: bool) -> StorageError | None:
        """Gives the failure. With `overwrite_models`, a model is fetched again once, and not at every reload."""
        if not (entry and entry.settings.source_model):
            return None
        wanted = tuple(getattr(entry.settings, key) for key in PULL_SETTINGS)
        if wanted == self._fetched and (not force or os.path.isdir(entry.settings.base_path)):
            return None
        if self._failure and self._failure[0] is entry and self._back_off.seconds_left and not force:
            return self._failure[1]
        # This imports the hub's library, which is slow.
        from corkage.lifecycle.pulling.pull import pull

        try:
            await pull(self._server, entry.settings, to_serve=True)
        except CorkageError as error:
            # The hub may come back. Any other failure would repeat a long download in vain, and so waits for a reload.
            self._back_off.note_failure(0 if isinstance(error, StorageError) else math.inf)
            self._failure = entry, StorageError(str(error))
            return self._failure[1]
        self._back_off.note_success()
        self._fetched, self._failure = wanted, None
        return None
