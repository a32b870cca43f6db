"""What a model that may sleep last loaded, kept so that it can wake whatever has become of its files."""

import logging
import os
from functools import partial
from pathlib import Path

from corkage.config.config_file import ModelEntry
from corkage.errors import LoadError
from corkage.formats.discovery import ModelScan
from corkage.lifecycle.data_files import DataFiles
from corkage.lifecycle.handler_stand_in import graph_within, hand_back_written_files, link_the_rest
from corkage.lifecycle.loader import Attempt
from corkage.lifecycle.plan import VersionSpec
from corkage.lifecycle.scanner import Scanner
from corkage.lifecycle.version_table import Served, VersionTable
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import Graph
from corkage.serving.records import LoadedVersion
from corkage.storage.file_copy import FileCopy
from corkage.storage.interface import Storage, StorageError, is_remote

log = logging.getLogger(__name__)


class LastGood:
    """One version as it was served, and a copy of its files. Its methods block."""

    def __init__(
        self,
        served: Served,
        storage: Storage,
        data_files: DataFiles | None,
        cache_folder: Path,
        earlier: "LastGood | None",
    ) -> None:
        """It takes over the copy of `earlier` if that has the same files. Raises OSError or StorageError."""
        assert served.loaded
        self.served, self.data_files = served.asleep(), data_files
        self._graph = served.loaded.info.graph.topology.graph if served.loaded.info.graph else None
        entry, source = served.spec
        self._main_file = storage.fetch(source)
        # A version's paths start where its main file's does, which for an absolute one is known only to the storage.
        if os.path.isabs(source.main):
            self._root = storage.fetch(source._replace(main=""))
        else:
            self._root = Path(str(self._main_file).removesuffix(source.main))
        named = [self._root / name for name, _ in source.fingerprints]
        files = {file for file in (*named, *(data_files.only_read() if data_files else ())) if file.is_file()}
        self._has_stood_in = False
        if earlier and earlier._copy.originals == files and earlier._can_lend_copy():
            self._copy: FileCopy = earlier._copy
        else:
            is_download = is_remote(entry.settings.base_path)
            self._copy = FileCopy(files, cache_folder, is_download=is_download, is_for_code=source.runs_code)

    def attempt(self) -> tuple[Attempt, Graph | None]:
        """How to load it again: from its own files if only its settings have changed. Raises LoadError."""
        (spec, loaded, *_), copy, main_file, graph = self.served, self._copy, self._main_file, self._graph
        newcomers = self.data_files.newcomers() if self.data_files else set()
        copy.leave_out(map(Path, self.data_files.own() if self.data_files else ()))
        if newcomers or not copy.has_unchanged_originals():
            if not copy.is_whole():
                raise LoadError("the copy of its files has been deleted")
            source, main_file = spec.source, copy.place_of(main_file)
            if source.runs_code:
                self._has_stood_in, graph = True, graph and graph_within(copy, graph)
                link_the_rest(copy, newcomers)
            if os.path.isabs(source.main) or source.runs_code:
                files = tuple((str(copy.place_of(self._root / name)), each) for name, each in source.fingerprints)
                spec = spec._replace(source=source._replace(main=str(main_file), fingerprints=files))
        assert loaded
        return Attempt(lambda: main_file, loaded.version, spec, None, is_proven=True), graph

    def hand_back(self) -> None:
        """Call it when what was loaded from `attempt` has been freed."""
        if self._has_stood_in:
            hand_back_written_files(self._copy)

    def shares_copy_with(self, other: "LastGood") -> bool:
        return self._copy is other._copy

    def close(self) -> None:
        self.hand_back()
        self._copy.close()

    def _can_lend_copy(self) -> bool:
        return not self._has_stood_in and self._copy.has_unchanged_originals()


class LastGoodVersions:
    """Those of one name. Nothing is copied for a version that has never been loaded, or that never sleeps."""

    def __init__(self, name: str, scanner: Scanner, cache_folder: Path) -> None:
        self._name, self._scanner, self._cache_folder = name, scanner, cache_folder
        self.by_version: dict[int, LastGood] = {}
        # For each version, this is the id of the last load that has been dealt with.
        self._seen: dict[int, int] = {}
        # These are by the id of a load that was made from them, and stay on the disk until that has been freed.
        self._in_use: dict[int, LastGood] = {}

    def specs(self) -> dict[int, VersionSpec]:
        return {version: good.served.spec for version, good in self.by_version.items()}

    async def copy_new_loads(self, table: VersionTable, entry: ModelEntry | None, found: ModelScan) -> None:
        """They already answer meanwhile. One whose files have changed since is copied if they ever change back."""
        may_sleep = bool(table.settings and table.settings.may_sleep)
        for version, served in list(table.served.items()):
            if not (served.loaded and served.is_resident) or self._seen.get(version) == served.loaded.id:
                continue
            good = None
            if may_sleep and found.sources.get(version) == served.spec.source:
                try:
                    good = await run_blocking(partial(self._copy, version, served, entry))
                except (OSError, StorageError) as error:
                    log.warning("%r is not freed when idle, since its files cannot be copied: %s", self._name, error)
                    self._seen[version] = served.loaded.id
            await self.forget(version, good)
            if good:
                self.by_version[version], self._seen[version] = good, served.loaded.id

    def note_restored(self, loaded: LoadedVersion) -> None:
        self._seen[loaded.version], self._in_use[loaded.id] = loaded.id, self.by_version[loaded.version]

    async def note_freed(self, loaded: LoadedVersion) -> None:
        if good := self._in_use.pop(loaded.id, None):
            await run_blocking(good.hand_back)
            await self._discard(good)

    async def forget(self, version: int, successor: LastGood | None = None) -> None:
        if (good := self.by_version.pop(version, None)) and not (successor and successor.shares_copy_with(good)):
            await self._discard(good)

    async def close(self) -> None:
        for good in {*self.by_version.values(), *self._in_use.values()}:
            await run_blocking(good.close)

    async def _discard(self, good: LastGood) -> None:
        if not any(map(good.shares_copy_with, (*self.by_version.values(), *self._in_use.values()))):
            await run_blocking(good.close)

    def _copy(self, version: int, served: Served, entry: ModelEntry | None) -> LastGood | None:
        """Blocks. Gives None if the files have changed meanwhile, and so are not known to be good."""
        scanner, earlier, (own_entry, source) = self._scanner, self.by_version.get(version), served.spec
        good = LastGood(
            served, scanner.storage(own_entry), scanner.data_files.get(version), self._cache_folder, earlier
        )
        if is_remote(own_entry.settings.base_path):
            return good
        if isinstance(found := scanner.scan(entry), ModelScan) and found.sources.get(version) == source:
            return good
        if not (earlier and good.shares_copy_with(earlier)):
            good.close()
        return None
