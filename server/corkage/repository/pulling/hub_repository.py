"""One commit of a repository on the hub."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from tqdm import tqdm

from corkage.errors import LoadError
from corkage.repository.storage.hub import TIMEOUT_SECONDS, failure_text
from corkage.repository.storage.hub_hashes import DamagedDownload, contradicts, stated_hash
from corkage.repository.storage.interface import ListedFolder

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A container's log gets a line now and then, where a terminal gets the library's bar."""

    def __init__(self, **options: Any) -> None:
        options.update(mininterval=_PROGRESS_SECONDS, delay=_PROGRESS_SECONDS, leave=False)
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            log.info("Fetched %.0f of %.0f MB", self.n / 1e6, (self.total or 0) / 1e6)


class HubRepository:
    """Its methods block, and raise LoadError."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._reporting():
            info = hub.model_info(name, timeout=TIMEOUT_SECONDS)
        self._commit = str(info.sha)
        # This listing leaves out paths that are hidden or lead upwards.
        self.root = ListedFolder({file.rfilename: self._commit for file in info.siblings or ()})

    def download(self, paths: Iterable[str], into: Path) -> None:
        missing = sorted({path for path in paths if not (into / path).exists()})
        for path in missing:
            log.info("Fetching %r from %s", path, self.name)
            with self._reporting():
                self._download(path, into)

    def _download(self, path: str, into: Path) -> None:
        progress = None if sys.stderr.isatty() else _LoggedProgress
        stated = stated_hash(self.name, path, self._commit)
        # The first may be a copy from the library's cache, and the second is not.
        for is_again in (False, True):
            hub.hf_hub_download(
                self.name, path, revision=self._commit, local_dir=into, tqdm_class=progress, force_download=is_again
            )
            if not contradicts(into / path, stated):
                return
        raise DamagedDownload(path, stated)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library lets its HTTP client's exceptions through.
            raise LoadError(f"Cannot fetch {self.name} from {hub.constants.ENDPOINT}: {failure_text(error)}") from None
