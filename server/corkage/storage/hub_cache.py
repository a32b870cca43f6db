"""What the hub library's cache knows of one revision of a repository, without asking the hub."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError

# A model loads without most of these files, and may then give other answers.
_SETTINGS_FILES = (".json", ".jinja")


class CachedRevision:
    def __init__(self, repository: str, revision: str, cache: Path | None = None) -> None:
        self._repository, self._revision = repository, revision
        self.cache = cache or Path(constants.HF_HUB_CACHE)
        self._home = self.cache / f"models--{repository.replace('/', '--')}"
        self._pointer = self._home / "refs" / revision

    def listing(self) -> tuple[str, list[str]] | None:
        """The commit and the files that have been downloaded, or None if there are none.

        Files of settings that are known to be missing are listed too, so that asking for one fails.
        """
        try:
            commit = self._revision if re.fullmatch("[0-9a-f]{40}", self._revision) else self._pointer.read_text()
        except OSError:
            return None
        snapshot = self.snapshot(commit)
        if not (paths := {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if not path.is_dir()}):
            return None
        with suppress(CachedRepoTreeNotFoundError):
            whole = hub.get_cached_repo_tree(self._repository, revision=commit, cache_dir=self.cache)
            paths |= {file.path for file in whole if file.path.endswith(_SETTINGS_FILES)}
        return commit, sorted(paths)

    def snapshot(self, commit: str) -> Path:
        return self._home / "snapshots" / commit

    def remember(self, commit: str) -> None:
        """Records which commit the revision points to. The library does so only for downloads by revision name."""
        if not self._pointer.is_file() or self._pointer.read_text() != commit:
            self._pointer.parent.mkdir(parents=True, exist_ok=True)
            # Workers share the cache, and one that is killed here must not leave the others an empty pointer.
            with tempfile.TemporaryDirectory(prefix=".corkage-", dir=self._home) as folder:
                draft = Path(folder, "pointer")
                draft.write_text(commit)
                draft.replace(self._pointer)
