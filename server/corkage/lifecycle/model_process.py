"""A generative model's process, which is replaced whenever it ends."""

import asyncio
import fcntl
import logging
import os
import pickle
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from corkage.errors import LoadError, UnreadableModel
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child import Child, ChildEnded
from corkage.runtime.threads import run_blocking
from corkage.storage.file_copy import FileCopy, is_copy
from corkage.storage.fingerprints import fingerprint_of
from corkage.storage.locations import is_remote
from corkage.tasks.genai.messages import SERVE, START, Launch, Launched

log = logging.getLogger(__name__)

# A process that keeps ending is started no more often than this, and one that cannot start less and less often.
_RESTART_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60
_BACKLOG = 2**16
# The copy is needed only if the process ends after its files have changed, which is not worth more disk than this.
_MOST_COPIED_BYTES = 2**32

# It is entered around each load, and gives what the process is to load in place of the model's own files.
Preparation = Callable[[Launch], AbstractAsyncContextManager[Launch]]


class ModelProcess:
    """It owns the socket that the process answers on, so requests that come during a restart wait for the next one."""

    def __init__(self, name: str, files: Sequence[Path]) -> None:
        self._name, self._files, self._resources = name, files, ExitStack()
        self._fingerprints = self._look_at_files()
        # Only this user may enter the folder, and so only this server can reach the socket.
        self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="corkage-")))
        # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
        self._resources.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_SH)
        self.address = str(self.folder / "socket")
        self._listener = self._resources.enter_context(closing(socket.socket(socket.AF_UNIX)))
        self._child: Child | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._copy: FileCopy | None = None
        self._preparation: Preparation = nullcontext

    async def start(self, launch: Launch, cache_folder: Path, preparation: Preparation | None = None) -> Launched:
        """Raises LoadError."""
        self._preparation = preparation or nullcontext
        try:
            self._listener.bind(self.address)
        except OSError as error:
            raise LoadError(f"cannot make the socket {self.address}: {error}; set TMPDIR to another folder") from None
        self._listener.listen(_BACKLOG)
        copying = asyncio.create_task(run_blocking(lambda: self._copy_files(launch, cache_folder)))
        try:
            launched = await self._load(launch)
        finally:
            await copying
        self._keeping = asyncio.create_task(self._keep_running(launch))
        return launched

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        try:
            if self._child:
                self._child.kill("is no longer needed")
                await asyncio.shield(self._child.ended)
        finally:
            self._resources.close()
            if self._copy:
                await run_blocking(self._copy.close)

    def _copy_files(self, launch: Launch, cache_folder: Path) -> None:
        """Blocks."""
        if is_copy(launch.path, cache_folder):
            return
        is_download = is_remote(launch.settings.base_path)
        try:
            copy = FileCopy(self._files, cache_folder, is_download=is_download, most_bytes=_MOST_COPIED_BYTES)
        except OSError as error:
            log.info("A new process for %r will need its files to be unchanged: %s", self._name, error)
            return
        if is_download or self._look_at_files() == self._fingerprints:
            self._copy = copy
        else:
            copy.close()

    async def _load(self, launch: Launch) -> Launched:
        async with self._preparation(launch) as prepared:
            self._child = Child("corkage.tasks.genai.host", self._listener.fileno())
            launched: Launched = await result_of(self._child, (START, pickle.dumps(prepared)), launch.path.name)
        return launched

    async def _keep_running(self, launch: Launch) -> None:
        while True:
            assert self._child
            since = time.monotonic()
            try:
                reason = await self._child.call(Message((SERVE, self._listener.fileno())))
                self._child.kill(reason.content)
                log.info("The process of %r %s", self._name, await asyncio.shield(self._child.ended))
            except ChildEnded as ending:
                log.error("The process of %r %s; starting another", self._name, ending)
            await asyncio.sleep(since + _RESTART_SECONDS - time.monotonic())
            pause = _RESTART_SECONDS
            while failure := await self._restart(launch):
                log.error("The process of %r cannot be started again: %s", self._name, failure)
                await self._turn_requests_away(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))

    async def _restart(self, launch: Launch) -> str | None:
        """Gives the reason if it fails."""
        try:
            # The servables hold the tokenizer of the old files, which must never meet other weights.
            if self._look_at_files() == self._fingerprints:
                await self._load(launch)
                assert self._child
                if self._look_at_files() == self._fingerprints:
                    return None
                self._child.kill("has read other files")
            if (copy := self._copy) and copy.is_whole():
                weights = launch.weights and copy.place_of(launch.weights)
                await self._load(launch._replace(path=copy.place_of(launch.path), weights=weights))
                return None
        except (LoadError, OSError) as error:
            return str(error)
        return "its files have changed since it was loaded, so it has to be reloaded"

    async def _turn_requests_away(self, seconds: float) -> None:
        def refuse() -> None:
            with suppress(OSError):
                self._listener.accept()[0].close()

        loop, descriptor = asyncio.get_running_loop(), self._listener.fileno()
        self._listener.setblocking(False)
        loop.add_reader(descriptor, refuse)
        try:
            await asyncio.sleep(seconds)
        finally:
            loop.remove_reader(descriptor)

    def _look_at_files(self) -> list[object]:
        return [fingerprint_of(str(file)) for file in self._files]


async def result_of(child: Child, call: object, what: str) -> Any:
    """For a child that replies with a pickled result, or with a text that says why `what` cannot be loaded."""
    try:
        result = pickle.loads((await child.call(Message(call))).content)
    except ChildEnded as ending:
        raise UnreadableModel(f"{what}: the process {ending} while it loaded the model") from None
    if isinstance(result, str):
        child.kill("failed to load its model")
        raise LoadError(f"{what}: {result}")
    return result
