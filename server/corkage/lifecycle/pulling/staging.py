"""Lets a model's folder appear whole or not at all."""

import asyncio
import fcntl
import logging
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from corkage.errors import LoadError
from corkage.runtime.threads import run_blocking

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.2
_REPLACED = "replaced"


@asynccontextmanager
async def staging_for(target: Path) -> AsyncIterator[Path]:
    """An empty, hidden folder on the target's file system. Servers that share a volume get it one at a time."""
    staging, lock = target.with_name(f".{target.name}.pulling"), None
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(target.parent, os.O_RDONLY)
        if not _try_lock(lock):
            log.info("Waiting for another process that is fetching into %s", target.parent)
            while not _try_lock(lock):
                await asyncio.sleep(_LOCK_POLL_SECONDS)
        # A process that was killed leaves this behind, and between the two renames it holds the only old folder.
        if (staging / _REPLACED).exists() and not target.exists():
            (staging / _REPLACED).rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise LoadError(f"cannot write {target}: {error.strerror}; see --model_repository_path") from None
    finally:
        if lock is not None:
            os.close(lock)


async def land(ready: Path, target: Path) -> None:
    """Puts a folder of the staging one in the target's place."""
    await run_blocking(lambda: _flush(ready))
    # Nothing is awaited between the two renames, so being stopped cannot come between them.
    replaced = target.rename(ready.with_name(_REPLACED)) if target.exists() else None
    try:
        ready.rename(target)
    except OSError:
        if replaced:
            replaced.rename(target)
        raise


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
