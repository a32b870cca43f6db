"""One commit of a repository on the hub, whose files are fetched into a folder of the caller's."""

import logging
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import constants
from tqdm import tqdm

from corkage.errors import LoadError
from corkage.storage.hub_cache import CachedRevision
from corkage.storage.hub_client import (
    HubListing,
    damage_in,
    download,
    failure_text,
    linked_hash,
    list_files,
)
from corkage.storage.interface import Folder, ListedFolder, StorageError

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

    def __init__(self, source: str) -> None:
        self.source, (self.name, _, revision) = source, source.partition("@")
        revision = unquote(revision) or "main"
        self._cached = CachedRevision(self.name, revision) if constants.HF_HUB_OFFLINE else None
        self.commit, paths = self._list(revision)
        # This listing leaves out paths that are hidden or lead upwards.
        self.root = ListedFolder(dict.fromkeys(paths, self.commit))
        self.paths = sorted(_paths_in(self.root))

    def _list(self, revision: str) -> HubListing:
        if not self._cached:
            with self._reporting():
                return list_files(self.name, revision)
        if not (listing := self._cached.listing()):
            raise LoadError(f"HF_HUB_OFFLINE is set, and {self.source} is not in the cache {self._cached.cache}")
        log.info("HF_HUB_OFFLINE is set, so %s has only its files in %s", self.source, self._cached.cache)
        return listing

    def download(self, paths: Iterable[str], into: Path) -> None:
        missing = sorted({path for path in paths if not (into / path).exists()})
        for path in missing:
            log.info("Fetching %r from %s", path, self.name)
            with self._reporting():
                if self._cached:
                    _copy(self._cached.snapshot(self.commit), path, into)
                else:
                    progress = None if sys.stderr.isatty() else _LoggedProgress
                    download(self.name, path, self.commit, local_dir=into, tqdm_class=progress)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library lets its HTTP client's exceptions through.
            place = self._cached.cache if self._cached else constants.ENDPOINT
            raise StorageError(f"Cannot fetch {self.source} from {place}: {failure_text(error)}") from None


def _copy(snapshot: Path, path: str, into: Path) -> None:
    if not (snapshot / path).is_file():
        raise LoadError(f"HF_HUB_OFFLINE is set, and the cache lacks {path}")
    (into / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(snapshot / path, into / path)
    if damage := damage_in(into / path, path, linked_hash(snapshot / path)):
        raise LoadError(damage)


def _paths_in(folder: Folder) -> Iterator[str]:
    yield from folder.files()
    for name in folder.folders():
        yield from (f"{name}/{path}" for path in _paths_in(folder.child(name)))
