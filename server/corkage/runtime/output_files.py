"""Writes a file that a user has named, and changes nothing about it but its content."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from corkage.errors import CorkageError


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or one of this process's descriptors, such as /dev/stdout."""
    return os.path.exists(path) and (_descriptor(path) is not None or not (path.is_file() or path.is_dir()))


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """A file gets its content only once that is whole, so a failure leaves an earlier one as it was.

    A symbolic link is followed, and a stream is written to as it is.
    """
    if is_stream(path):
        with _naming(path):
            # To open /dev/stdout anew would empty a file that the shell appends to.
            descriptor = _descriptor(path)
            stream = path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
        with stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    with _naming(path):
        exists = _is_there_to_overwrite(target)
        # Only the user may enter this folder, so nobody else can read the draft of a private file.
        beside = not exists or os.access(target.parent, os.W_OK)
        drafts = tempfile.TemporaryDirectory(prefix=".corkage-", dir=target.parent if beside else None)
    with drafts as folder:
        with (draft := Path(folder, target.name)).open("wb") as file:
            yield file
        with _naming(path):
            _put_in_place(draft, target)


def write_output(path: Path, content: bytes) -> None:
    with _naming(path), output_file(path) as file:
        file.write(content)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CorkageError(f"cannot write {path}: {error.strerror}") from None


def _descriptor(path: Path) -> int | None:
    while path.is_symlink():
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def _is_there_to_overwrite(target: Path) -> bool:
    """Raises OSError for a folder or a read-only file, which a rename would replace without a word."""
    try:
        os.close(os.open(target, os.O_WRONLY))
    except FileNotFoundError:
        return False
    return True


def _put_in_place(draft: Path, target: Path) -> None:
    with draft.open("rb") as content:
        # A crash must not leave an empty file in place of the earlier one.
        os.fsync(content.fileno())
        if not target.exists():
            draft.replace(target)
        elif not _replaces_unnoticed(draft, target):
            with os.fdopen(os.open(target, os.O_WRONLY), "wb") as file:
                _reserve(file, draft.stat().st_size)
                shutil.copyfileobj(content, file)
                file.truncate()


def _replaces_unnoticed(draft: Path, target: Path) -> bool:
    """A rename is atomic, but would lose other hard links, an access list, or an owner that this user cannot give."""
    earlier = target.stat()
    # It also fails for a file that is mounted by itself, as in a container.
    with suppress(OSError):
        os.chown(draft, earlier.st_uid, earlier.st_gid)
        draft.chmod(stat.S_IMODE(earlier.st_mode))
        if earlier.st_nlink == 1 and _attributes(draft) == _attributes(target):
            draft.replace(target)
            return True
    return False


def _attributes(path: Path) -> dict[str, bytes]:
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def _reserve(file: IO[bytes], size: int) -> None:
    """A full disk then shows before any of the earlier content is overwritten."""
    earlier_size = os.fstat(file.fileno()).st_size
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            file.truncate(earlier_size)
            raise
