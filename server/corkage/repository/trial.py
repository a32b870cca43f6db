"""Loads a newly arrived model in another process first, since a damaged file can crash or hang an engine."""

import asyncio
import os
import pickle
import sys
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.engines.files import SAVED_MODEL, companion_names
from corkage.errors import LoadError, UnreadableModel
from corkage.processes import describe_exit, die_with_parent, return_freed_memory
from corkage.servables.loading import load_model


def trial_timeout(path: Path) -> float:
    """A minute, and a second for each megabyte."""
    files = [path.parent / name for name in (path.name, *companion_names(path.name))]
    if path.name == SAVED_MODEL:
        files += path.parent.glob("variables/*")
    return 60 + sum(file.stat().st_size for file in files if file.exists()) / 1e6


class TrialProcess:
    """Started on first use, kept for later trials, and replaced after a crash."""

    def __init__(self, server: ServerSettings) -> None:
        self._server = server
        self._process: asyncio.subprocess.Process | None = None
        self._one_at_a_time = asyncio.Lock()

    async def try_model(self, path: Path, settings: ModelSettings, timeout: float) -> None:
        """Raises LoadError unless the model loads and warms up."""
        async with self._one_at_a_time:
            process = await self._running()
            assert process.stdin and process.stdout
            try:
                async with asyncio.timeout(timeout):
                    process.stdin.write(pickle.dumps((path, settings, self._server)))
                    verdict = await process.stdout.readline()
            except TimeoutError:
                await self.stop()
                raise UnreadableModel(f"the engine did not finish loading {path.name} within {timeout:.0f} s") from None
            if not verdict:
                ending = describe_exit(await process.wait())
                raise UnreadableModel(f"the engine crashed ({ending}) on {path.name}; the file is probably damaged")
        if failure := pickle.loads(bytes.fromhex(verdict.decode())):
            raise failure

    async def _running(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            command = [sys.executable, "-P", "-m", __name__]
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=2**24)
        return self._process

    async def stop(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()


def _run_trials() -> None:
    die_with_parent()
    # Serving comes first.
    os.nice(10)
    # Engines print to standard output.
    verdicts = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek():
        try:
            load_model(*pickle.load(requests))
            failure = None
        except Exception as error:
            failure = type(error)(str(error)) if isinstance(error, LoadError) else LoadError(plain_message(error))
        return_freed_memory()
        verdicts.write(f"{pickle.dumps(failure).hex()}\n".encode())


if __name__ == "__main__":
    _run_trials()
