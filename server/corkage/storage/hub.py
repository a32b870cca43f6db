"""Models on the Hugging Face hub: `hf://org/repo[@revision][/path]`."""

import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from huggingface_hub.errors import HfHubHTTPError

from corkage.runtime.back_off import BackOff
from corkage.storage.hub_cache import CachedRevision
from corkage.storage.hub_client import HubListing, download, failure_text, list_files
from corkage.storage.interface import Folder, ListedFolder, StorageError, StoredFiles

_LOCATION = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")
_NONE = "none that can be served; --source_model converts PyTorch weights"
_LONGEST_BACK_OFF_SECONDS = 300


class HubStorage:
    """The storage for one `hf://` location. Files are downloaded into the hub library's cache."""

    warnings = ()

    def __init__(
        self,
        location: str,
        cache_dir: Path | None,
        names_a_file: Callable[[str], bool],
        holds_model: Callable[[Folder], bool],
    ) -> None:
        self._names_a_file, self._holds_model = names_a_file, holds_model
        match = _LOCATION.fullmatch(location)
        if not match or ".." in unquote(match[2] or ""):
            raise StorageError(f"{location}: expected hf://org/repo, optionally with @revision and /path")
        self._location, self._repository, self._revision = location, match[1], unquote(match[2] or "main")
        path = match[3] or ""
        folder, _, name = path.rpartition("/")
        self._file_name = name if names_a_file(name) else None
        folder = folder if self._file_name else path
        self._prefix = f"{folder}/" if folder else ""
        self._cache = cache_dir / "huggingface" if cache_dir else None
        self._cached = CachedRevision(self._repository, self._revision, self._cache)
        self._listing: HubListing | None = None
        # These files have passed their check, as they were when they had these modification times.
        self._sound: dict[tuple[str, str], tuple[Path, int]] = {}
        self._back_off, self._last_failure = BackOff(_LONGEST_BACK_OFF_SECONDS), ""

    def list_root(self, *, force: bool) -> tuple[Folder, str | None]:
        """Lists the files. The hub is a public service, so a poll reuses the first listing unless `force` is set."""
        if force:
            self._back_off.until = 0
        if force or self._listing is None:
            self._listing = self._list()
        commit, paths = self._listing
        fingerprints = {path.removeprefix(self._prefix): commit for path in paths if path.startswith(self._prefix)}
        root = ListedFolder(fingerprints)
        has_model = any(map(self._is_worth_naming, root.files())) or any(name.isdigit() for name in root.folders())
        if not (self._file_name in fingerprints if self._file_name else has_model or self._holds_model(root)):
            offered = [
                path
                for path in paths
                if self._is_worth_naming(path) and not path.endswith((".py", ".pbtxt", ".pdiparams"))
            ]
            models = ", ".join(offered[:20]) or _NONE
            raise StorageError(f"{self._location} is not a model. Those in {self._repository} are: {models}")
        return root, self._file_name

    def _is_worth_naming(self, path: str) -> bool:
        """Some models end as most of a repository's other files do."""
        return self._names_a_file(path) and not path.endswith((".json", ".txt"))

    def fetch(self, source: StoredFiles) -> Path:
        """Downloads the version. The library writes atomically, shows progress, and skips cached files."""
        with self._asking():
            files = {path: self._download(path, cast(str, commit)) for path, commit in source.fingerprints}
            self._cached.remember(cast(str, source.fingerprints[0][1]))
        return files[posixpath.normpath(source.main)]

    def _download(self, path: str, commit: str) -> Path:
        file, modified = self._sound.get((path, commit), (None, 0))
        if not file or not file.exists() or file.stat().st_mtime_ns != modified:
            file = download(self._repository, self._prefix + path, commit, cache_dir=self._cache)
            self._sound[path, commit] = file, file.stat().st_mtime_ns
        return file

    def _list(self) -> HubListing:
        try:
            with self._asking():
                return list_files(self._repository, self._revision)
        except StorageError:
            # The files that an earlier run downloaded stand in, so that a restart does not depend on the hub.
            if not (listing := self._listing or self._cached.listing()):
                raise
            # What has been downloaded can be fetched without the hub.
            self._back_off.until = 0
            return listing

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """After a failure the hub is left alone for a while, and that failure stands in for its answers."""
        if self._back_off.seconds_left:
            raise StorageError(self._last_failure)
        try:
            yield
        except Exception as error:  # The library lets its HTTP client's exceptions through.
            self._last_failure = f"{self._location}: {failure_text(error)}"
            self._back_off.note_failure(_retry_after(error))
            raise StorageError(self._last_failure) from None
        self._back_off.note_success()


def _retry_after(error: BaseException | None) -> float:
    """The seconds that the reply behind an error asks a client to wait."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    given = error.response.headers.get("retry-after", "") if isinstance(error, HfHubHTTPError) else ""
    with suppress(ValueError):
        return float(given) if given.isdigit() else parsedate_to_datetime(given).timestamp() - time.time()
    return 0
