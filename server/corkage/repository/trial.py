"""Loads a newly arrived model in another process first, since a damaged file can crash or hang an engine."""

import asyncio
import os
import pickle
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.engines.files import SAVED_MODEL, companion_names
from corkage.errors import LoadError, UnreadableModel
from corkage.processes import return_freed_memory
from corkage.servables.children.channel import Message
from corkage.servables.children.child import Child, ChildEnded
from corkage.servables.children.child_side import answer_parent
from corkage.servables.loading import load_model


def trial_timeout(path: Path) -> float:
    """A minute, and a second for each megabyte."""
    files = [path.parent / name for name in (path.name, *companion_names(path.name))]
    if path.name == SAVED_MODEL:
        files += path.parent.glob("variables/*")
    return 60 + sum(file.stat().st_size for file in files if file.exists()) // 10**6


class TrialProcess:
    """Started on first use, kept for later trials, and replaced after a crash."""

    def __init__(self, server: ServerSettings) -> None:
        self._server = server
        self._child: Child | None = None
        self._one_at_a_time = asyncio.Lock()

    async def try_model(self, path: Path, settings: ModelSettings, timeout: float) -> None:
        """Raises LoadError unless the model loads and warms up."""
        async with self._one_at_a_time:
            if not self._child or not await _answers(self._child):
                self._child = Child(__name__)
            try:
                verdict = await self._child.call(Message(pickle.dumps((path, settings, self._server))), timeout)
            except ChildEnded as ending:
                raise UnreadableModel(f"{path.name} is probably damaged: a process that tried it {ending}") from None
        if failure := pickle.loads(verdict.content):
            raise failure

    async def stop(self) -> None:
        if self._child:
            self._child.kill("was stopped")
            await self._child.ended


async def _answers(child: Child) -> bool:
    """Asked first, so that a model is not blamed for a process that was killed while idle."""
    try:
        await child.call(Message(None), 60)
    except ChildEnded:
        return False
    return True


def _try(request: Message) -> Message:
    failure = None
    try:
        if request.content:
            load_model(*pickle.loads(request.content))
    except Exception as error:
        failure = error.detached() if isinstance(error, LoadError) else LoadError(plain_message(error))
    return_freed_memory()
    return Message(pickle.dumps(failure))


if __name__ == "__main__":
    # Serving comes first.
    os.nice(10)
    answer_parent(_try)
