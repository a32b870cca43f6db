"""Copies of a model's files that no user writes to, for whatever has to read those files a second time."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

from corkage.storage.fingerprints import Fingerprint, fingerprint_of

_FOLDER, _LOCK = "copies", ".lock"
# This is Linux's request to share a file's blocks until one side is written to, as XFS, Btrfs and ZFS can.
_FICLONE = 0x40049409
_SPARE_BYTES = 2**30
_FINDING_HOME = threading.Lock()
# A file that has been copied once, and has not changed since, needs only a link to that copy.
_copied: WeakValueDictionary[tuple[Path, Fingerprint | None], "FileCopy"] = WeakValueDictionary()


class FileCopy:
    """Each file lies at its absolute path below one folder, so paths from one to another still hold.

    Its methods block. It costs no descriptor, since a server may have thousands.
    """

    def __init__(
        self,
        files: Iterable[Path],
        cache_folder: Path,
        *,
        is_download: bool = False,
        is_for_code: bool = False,
        most_bytes: float = float("inf"),
    ) -> None:
        """Raises OSError. Only a download is linked to, since a hard link does not outlast `cp` over its file.

        Code may write to its copy, which therefore shares no file with another.
        """
        with _FINDING_HOME:
            home = _home(cache_folder.absolute())
        self._folder = Path(tempfile.mkdtemp(dir=home))
        self._fingerprints: dict[Path, Fingerprint | None] = {}
        self._copied_at: dict[Path, int | None] = {}
        originals = set(files)
        try:
            size = sum(file.stat().st_size for file in originals)
            has_room = size <= most_bytes and size + _SPARE_BYTES <= shutil.disk_usage(home).free
            for file in originals:
                (copy := self.place_of(file)).parent.mkdir(parents=True, exist_ok=True)
                fingerprint = fingerprint_of(str(file))
                other = None if is_for_code else _copied.get((file, fingerprint))
                twin = file if is_download else other and other.place_of(file)
                if not copy.exists() and not (twin and _link(twin, copy)) and not _clone(file, copy):
                    if not has_room:
                        raise OSError(errno.ENOSPC, f"{size / 1e6:.0f} MB are too much for a copy", str(home))
                    shutil.copy(file, copy)
                self._copied_at[file] = _modified(copy)
                # A link moves the change time of its file.
                self._fingerprints[file] = fingerprint_of(str(file)) if is_download else fingerprint
                if not is_for_code:
                    _copied[file, fingerprint] = self
        except BaseException:
            self.close()
            raise

    @property
    def originals(self) -> Collection[Path]:
        return self._fingerprints.keys()

    @property
    def folders(self) -> set[Path]:
        """The original folders that have a counterpart here."""
        return {folder for file in self._copied_at for folder in Path(os.path.abspath(file)).parents}

    def place_of(self, original: Path | str) -> Path:
        return self._folder / os.path.abspath(original).lstrip("/")

    def original_of(self, copy: Path) -> Path:
        return "/" / copy.relative_to(self._folder)

    def is_whole(self) -> bool:
        return all(self.place_of(file).exists() for file in self._fingerprints)

    def has_unchanged_originals(self) -> bool:
        return all(fingerprint_of(str(file)) == before for file, before in self._fingerprints.items())

    def written_to(self) -> list[Path]:
        """The files whose copy has changed while they have not."""
        unchanged = [file for file, before in self._fingerprints.items() if fingerprint_of(str(file)) == before]
        return [file for file in unchanged if _modified(self.place_of(file)) not in (None, self._copied_at[file])]

    def leave_out(self, files: Iterable[Path]) -> None:
        """One whose original is gone stays."""
        for file in filter(Path.exists, self._fingerprints.keys() & set(files)):
            del self._fingerprints[file]
            self.place_of(file).unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def is_copy(path: Path, cache_folder: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _places(cache_folder.absolute()))


def _places(cache_folder: Path) -> list[Path]:
    """The temporary folder comes second, since it is often held in memory."""
    places = [cache_folder / _FOLDER]
    with suppress(OSError):
        places.append(Path(tempfile.gettempdir(), f"corkage-{_FOLDER}-{os.getuid()}"))
    return places


@cache
def _home(cache_folder: Path) -> Path:
    """This process's own folder."""
    *better, last = _places(cache_folder)
    for place in better:
        with suppress(OSError):
            return _claim_folder_in(place)
    # Anyone may have made this one in the temporary folder.
    if last.parent != cache_folder and os.path.lexists(last) and last.lstat().st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", str(last))
    return _claim_folder_in(last)


def _claim_folder_in(place: Path) -> Path:
    """A process holds a lock in its folder until it ends, and removes those of the processes that have ended."""
    place.mkdir(parents=True, exist_ok=True)
    with (place / _LOCK).open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in place.iterdir():
            with suppress(OSError), (other / _LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
        home = Path(tempfile.mkdtemp(dir=place))
        fcntl.flock(os.open(home / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
        with suppress(OSError):
            fcntl.flock(os.open(home, os.O_RDONLY), fcntl.LOCK_SH)
        return home


def _modified(file: Path) -> int | None:
    return fingerprint[1] if (fingerprint := fingerprint_of(str(file))) else None


def _link(file: Path, copy: Path) -> bool:
    with suppress(OSError):
        os.link(file.resolve(), copy)
        return True
    return False


def _clone(file: Path, copy: Path) -> bool:
    with suppress(OSError), file.open("rb") as source, copy.open("wb") as target:
        fcntl.ioctl(target, _FICLONE, source.fileno())
        shutil.copymode(file, copy)
        return True
    return False
