"""A generative model's process, which is replaced whenever it ends."""

import asyncio
import fcntl
import logging
import os
import socket
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from corkage.errors import LoadError
from corkage.runtime.children.child import Child, ChildFailed
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.threads import run_blocking
from corkage.storage.file_copy import FileCopy, is_copy
from corkage.storage.loaded_files import LoadedFiles
from corkage.tasks.genai.messages import Launch, Launched
from corkage.tasks.generative import Preparation, reading

if TYPE_CHECKING:
    from corkage.tasks.genai.host import GenerativeHost

log = logging.getLogger(__name__)

_BACKLOG = 2**16
# The copy is needed only if the process ends after its files have changed, which is not worth more disk than this.
_MOST_COPIED_BYTES = 2**32


class ModelProcess:
    """It owns the socket that the process answers on, so requests that come during a restart wait for the next one."""

    def __init__(self, name: str, files: LoadedFiles) -> None:
        self._name, self._files, self._resources = name, files, ExitStack()
        # Only this user may enter the folder, and so only this server can reach the socket.
        self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="corkage-")))
        # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
        self._resources.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_SH)
        self.address = str(self.folder / "socket")
        self._listener = self._resources.enter_context(closing(socket.socket(socket.AF_UNIX)))
        self._resources.callback(asyncio.get_running_loop().remove_reader, self._listener)
        self._process = Supervised(repr(name), self._start_child)
        self._copy: FileCopy | None = None

    async def start(self, launch: Launch, cache_folder: Path, preparation: Preparation) -> Launched:
        """Raises LoadError."""
        self._launch, self._preparation = launch, preparation
        try:
            self._listener.bind(self.address)
        except OSError as error:
            raise LoadError(f"cannot make the socket {self.address}: {error}; set TMPDIR to another folder") from None
        self._listener.listen(_BACKLOG)
        copying = asyncio.create_task(run_blocking(lambda: self._copy_files(launch, cache_folder)))
        try:
            await self._process.keep_running()
        finally:
            await copying
        return self._launched

    async def close(self) -> None:
        try:
            await self._process.stop()
        finally:
            self._resources.close()
            if self._copy:
                await run_blocking(self._copy.close)

    def _copy_files(self, launch: Launch, cache_folder: Path) -> None:
        """Blocks."""
        try:
            if not is_copy(launch.path, cache_folder):
                self._copy = self._files.copy(cache_folder, _MOST_COPIED_BYTES)
        except LoadError as error:
            log.info("A new process for %r will need its files to be unchanged, since they %s", self._name, error)

    async def _start_child(self) -> Child:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener)
        try:
            child = await (self._load(self._launch) if self._process.starts == 1 else self._load_again())
        except Exception:
            # Until the next try, requests fail instead of waiting.
            self._listener.setblocking(False)
            loop.add_reader(self._listener, self._turn_request_away)
            raise
        self._serving = asyncio.create_task(self._serve(child))
        return child

    async def _load(self, launch: Launch) -> "HostProcess[GenerativeHost]":
        # A load can also be stopped after the process has answered, while the prepared files are being removed.
        with ExitStack() as until_ready:
            async with self._preparation(launch) as prepared:
                child: HostProcess[GenerativeHost] = HostProcess("corkage.tasks.genai.host", self._listener.fileno())
                until_ready.enter_context(child.killed_on_failure())
                with reading(launch.path):
                    self._launched = await child.host().load(prepared)
        return child

    async def _load_again(self) -> "HostProcess[GenerativeHost]":
        launch = self._launch
        # The servables hold the tokenizer of the old files, which must never meet other weights.
        if self._files.are_unchanged():
            child = await self._load(launch)
            if self._files.are_unchanged():
                return child
            child.kill("has read other files")
        if not (copy := self._copy) or not copy.is_whole():
            raise LoadError("its files have changed since it was loaded, so it has to be reloaded")
        weights = launch.weights and copy.place_of(launch.weights)
        return await self._load(launch._replace(path=copy.place_of(launch.path), weights=weights))

    async def _serve(self, child: "HostProcess[GenerativeHost]") -> None:
        try:
            self._process.retire(await child.host().serve(self._listener.fileno()))
        except ChildFailed as failure:
            child.kill(str(failure))

    def _turn_request_away(self) -> None:
        with suppress(OSError):
            self._listener.accept()[0].close()
