"""Models in S3, Google Cloud Storage and Azure Blob Storage."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import obstore
from obstore.exceptions import BaseError
from tqdm import tqdm

from corkage.storage.bucket_hashes import damage_in
from corkage.storage.clouds import connect
from corkage.storage.interface import Folder, ListedFolder, StorageError, StoredFiles, StoredObject
from corkage.storage.listing import Lister

_UNFINISHED = ".unfinished-"
_ABANDONED_AFTER_SECONDS = 24 * 3600
# Two downloads of a version are kept: the newest, and the one that may still be serving.
_DOWNLOADS_KEPT = 2


class _OneLevel(ListedFolder):
    """A folder whose subfolders are listed only when they are asked for by name."""

    def __init__(self, fingerprints: dict[str, Hashable], list_below: Callable[[str], dict[str, Hashable]]) -> None:
        super().__init__(fingerprints)
        self._list_below = list_below

    def child(self, name: str) -> ListedFolder:
        return _OneLevel(self._list_below(f"{name}/"), lambda below: self._list_below(f"{name}/{below}"))


class BucketStorage:
    """The storage for one bucket location. It lists the objects there and downloads versions into a local cache."""

    def __init__(self, location: str, downloads: Path, names_a_file: Callable[[str], bool]) -> None:
        self._location, self._downloads = location, downloads / _digest(location.rstrip("/"))
        with self._reporting():
            self._store, path = connect(location)
        self._lister = Lister(self._store)
        folder, _, name = path.rpartition("/")
        self._file_name = name if names_a_file(name) and not location.endswith("/") else None
        folder = folder if self._file_name else path
        self._prefix = f"{folder}/" if folder else ""
        # These downloads have been checked since the server started.
        self._sound: set[Path] = set()

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._lister.warnings))

    def list_root(self, *, force: bool) -> tuple[Folder, str | None]:
        self._lister.warnings.clear()
        fingerprints = self._list("")
        root = _OneLevel(fingerprints, self._list) if self._file_name else ListedFolder(fingerprints)
        # A bucket has no empty folders, so this is a wrong path, or a model that is being replaced.
        if not fingerprints or (self._file_name and self._file_name not in fingerprints):
            raise StorageError("; ".join([f"{self._location} does not exist", *self.warnings]))
        return root, self._file_name

    def _list(self, below: str) -> dict[str, Hashable]:
        """Lists the objects' fingerprints. A single model file may sit beside a data set, so it gets only one level."""
        with self._reporting():
            return self._lister.objects(self._prefix + below, recursive=not self._file_name)

    def fetch(self, source: StoredFiles) -> Path:
        """Downloads the version unless it is cached, and returns the local path of its main file.

        A download is named after its files' sizes and tags, and appears only when it is complete and checked.
        """
        objects = cast(dict[str, StoredObject], dict(source.fingerprints))
        version = self._downloads / _digest(source.main)
        landed = version / _digest(tuple((path, (each.size, each.tag)) for path, each in objects.items()))
        if not landed.is_dir():
            with self._downloaded(objects, version) as files:
                try:
                    os.rename(files, landed)
                except OSError:
                    # The rename may fail because another server that shares the cache finished the same download first.
                    if not landed.is_dir():
                        raise
                _prune(version)
        elif landed not in self._sound:
            self._mend(landed, objects)
        self._sound.add(landed)
        return landed / source.main

    def _mend(self, landed: Path, objects: dict[str, StoredObject]) -> None:
        """An earlier run may not have checked what it downloaded."""
        with self._reporting():
            damaged = {path: each for path, each in objects.items() if self._damage(path, each, landed / path)}
        if damaged:
            with self._downloaded(damaged, landed.parent) as files:
                for path in damaged:
                    os.renames(files / path, landed / path)

    @contextmanager
    def _downloaded(self, objects: dict[str, StoredObject], version: Path) -> Iterator[Path]:
        """A temporary folder with a sound copy of each object."""
        try:
            version.mkdir(parents=True, exist_ok=True)
            unfinished = tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=version)
        except OSError as error:
            raise StorageError(f"cannot download into {version}: {error.strerror}; set --cache_dir") from None
        with unfinished as folder, self._reporting():
            for path, stored in objects.items():
                self._download(path, stored, file := Path(folder, "files", path))
                if damage := self._damage(path, stored, file):
                    raise StorageError(f"{self._location}: {path} arrived damaged: {damage}")
            yield Path(folder, "files")

    def _damage(self, path: str, stored: StoredObject, file: Path) -> str | None:
        if not file.exists():
            return "it is missing"
        return None if file.is_dir() else damage_in(file, self._store, self._prefix + path, stored)

    def _download(self, path: str, stored: StoredObject, target: Path) -> None:
        size, tag, _ = stored
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            reply = obstore.get(self._store, self._prefix + path, options={"if_match": tag} if tag and size else {})
        except FileNotFoundError:
            if size:
                raise
            # In a listing, the marker of an empty folder looks like an empty file.
            target.mkdir()
            return
        # tqdm shows nothing unless it writes to a terminal.
        bar = tqdm(desc=ascii(path), total=size, unit="B", unit_scale=True, leave=False, disable=None)
        with bar, target.open("wb") as file:
            for chunk in reply.stream(min_chunk_size=2**20):
                bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # A URL's query may hold a signature, and the text is shown to clients.
            text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", str(error).partition("Debug source")[0])
            raise StorageError(f"{self._location}: {' '.join(text.split())[:600]}") from None


def _digest(value: Hashable) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _prune(version: Path) -> None:
    newest_first = sorted(version.iterdir(), key=lambda folder: folder.stat().st_mtime, reverse=True)
    unfinished = [folder for folder in newest_first if folder.name.startswith(_UNFINISHED)]
    abandoned = [folder for folder in unfinished if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_SECONDS]
    for folder in [folder for folder in newest_first if folder not in unfinished][_DOWNLOADS_KEPT:] + abandoned:
        shutil.rmtree(folder, ignore_errors=True)
