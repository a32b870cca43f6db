"""The process in which spot checks run. It gets only the time that nothing else wants."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from corkage.accuracy.spot_check import SpotCheck
from corkage.config.server_settings import ServerSettings
from corkage.errors import LoadError
from corkage.lifecycle.load_basis import LoadBasis
from corkage.runtime.children.child import ChildFailed, told
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.threads import run_blocking
from corkage.serving.observers import Answered
from corkage.serving.records import LoadedVersion

if TYPE_CHECKING:
    from corkage.accuracy.spot_check_host import SpotCheckHost

# On a machine with no time to spare, even a small step takes minutes.
_STEP_SECONDS, _ENDING_SECONDS = 3600, 2
_COPIES_IN_MEMORY = 3


class ReferenceProcess:
    """It starts with the first check, and holds one model's reference at a time."""

    def __init__(self, server: ServerSettings) -> None:
        self._server = server
        self._child: HostProcess[SpotCheckHost] | None = None
        self._load_id: int | None = None

    async def check(self, loaded: LoadedVersion, basis: LoadBasis, answered: Answered) -> SpotCheck:
        """Raises LoadError if the model's other answers cannot be checked either."""
        question, inputs, outputs, _ = answered
        if not outputs:
            return SpotCheck("skipped", reason="a request and its answer were too large to be kept")
        try:
            host = (await self._holding(loaded, basis)).host(_STEP_SECONDS, question.size)
            found = await host.check(question, len(inputs), tensors=[*inputs, *outputs])
        except (ChildFailed, OSError) as failure:
            raise LoadError(f"the process of the reference {told(failure)}") from None
        if not await run_blocking(basis.files.are_unchanged):
            raise LoadError("its files changed while the reference was reading them")
        return found

    async def end(self) -> None:
        """Even ending needs the processor, so a busy server does not wait long for that."""
        child, self._child = self._child, None
        if child:
            child.kill("has done its work")
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(child.ended), _ENDING_SECONDS)

    async def _holding(self, loaded: LoadedVersion, basis: LoadBasis) -> "HostProcess[SpotCheckHost]":
        if self._child and self._child.is_alive and self._load_id == loaded.id:
            return self._child
        self._load_id = None
        if obstacle := await run_blocking(lambda: basis.why_not_read_again(_COPIES_IN_MEMORY)):
            raise LoadError(f"the reference could not be loaded, as {obstacle}")
        if not (self._child and self._child.is_alive):
            self._child = HostProcess("corkage.accuracy.spot_check_host")
            self._child.use_only_spare_time()
        await self._child.host(_STEP_SECONDS).load(basis.spec, loaded.info, str(basis.judged_in), self._server)
        self._load_id = loaded.id
        return self._child
