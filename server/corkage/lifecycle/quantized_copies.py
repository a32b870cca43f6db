"""The copies in static INT8 that ladders have made. Each is named after its content. Every method blocks."""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from corkage.verification.cache_files import digest

_FILE = "model.xml"
# Each new version of a model leaves its predecessor's copy behind.
_UNUSED_SECONDS = 30 * 86400


class QuantizedCopies:
    def __init__(self, cache_folder: Path) -> None:
        self._cached = cache_folder / "quantized"
        self._private: tempfile.TemporaryDirectory[str] | None = None

    def find(self, name: str) -> Path | None:
        """Gives None for one that is gone or damaged."""
        for home in (self._cached, *([Path(self._private.name)] if self._private else [])):
            with suppress(OSError):
                if _name_of(copy := home / name / _FILE) == name:
                    with suppress(OSError):
                        os.utime(copy.parent)
                    return copy
        return None

    def new_draft(self, *, may_cache: bool) -> Path:
        """Where to write a copy, which is then either kept or dropped. Raises OSError."""
        if may_cache:
            with suppress(OSError):
                self._cached.mkdir(parents=True, exist_ok=True)
                for old in self._cached.iterdir():
                    if time.time() - old.stat().st_mtime > _UNUSED_SECONDS:
                        shutil.rmtree(old, ignore_errors=True)
                return Path(tempfile.mkdtemp(prefix=".draft-", dir=self._cached), _FILE)
        self._private = self._private or tempfile.TemporaryDirectory(prefix="corkage-")
        return Path(tempfile.mkdtemp(dir=self._private.name), _FILE)

    def keep(self, draft: Path) -> str:
        """Gives its name. Raises OSError."""
        if not self.find(name := _name_of(draft)):
            shutil.rmtree(place := draft.parent.with_name(name), ignore_errors=True)
            # The server that reads the cache may run as another user than the one who filled it.
            draft.parent.chmod(place.parent.stat().st_mode & 0o755)
            draft.parent.rename(place)
        return name

    def drop(self, draft: Path) -> None:
        shutil.rmtree(draft.parent, ignore_errors=True)

    def close(self) -> None:
        if self._private:
            self._private.cleanup()


def _name_of(copy: Path) -> str:
    return hashlib.sha256(f"{digest(copy)} {digest(copy.with_suffix('.bin'))}".encode()).hexdigest()[:32]
