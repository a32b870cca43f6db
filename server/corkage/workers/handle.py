"""The supervisor's side of one worker."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from itertools import count

from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.errors import CorkageError
from corkage.runtime.process import describe_exit, start_program
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.serving.load_spec import LoadSpec, Usage
from corkage.serving.records import ModelRecord, Records
from corkage.serving.sampler import PickedAnswer
from corkage.telemetry.counters import MetricsSnapshot
from corkage.tensors.shared_memory import Region, SharedMemoryRegistry
from corkage.workers.rpc import ChannelClosed, RpcChannel
from corkage.workers.worker import Worker

log = logging.getLogger(__name__)

_SNAPSHOT_SECONDS = 5
_HUNG_SECONDS = 60
# An engine may hold the interpreter for as long as it takes to load a large model.
_HUNG_LOADING_SECONDS = 600


class WorkerHandle:
    """A worker's process, and what it has been told so far."""

    def __init__(self, admin: Admin, settings: ServerSettings) -> None:
        self.process, connection = start_program("corkage.workers.worker")
        self._channel: RpcChannel[Worker] = RpcChannel(connection, lambda _: admin, settings)
        self.remote = self._channel.peer
        self.last_snapshot = MetricsSnapshot()
        self._loads: dict[int, asyncio.Task[ServableInfo]] = {}
        self._published: dict[str, ModelRecord] = {}
        self._regions: dict[str, Region] = {}
        self._syncing = asyncio.Lock()
        self.ended = asyncio.create_task(self._wait_for_exit())
        self._watching = asyncio.create_task(self._kill_if_hung())

    async def _kill_if_hung(self) -> None:
        """It counts its own sleeps, not the clock, so a pause of the whole container is not held against the worker."""
        while self.is_alive:
            # A worker has nothing to flush, so an answer only shows that its event loop turns.
            answer = asyncio.gather(self.remote.flush(), return_exceptions=True)
            for silent_seconds in count(1):
                await asyncio.sleep(1)
                if answer.done():
                    break
                is_loading = not all(load.done() for load in self._loads.values())
                if silent_seconds >= (_HUNG_LOADING_SECONDS if is_loading else _HUNG_SECONDS):
                    self.kill(f"has not answered for {silent_seconds} s")
                    return

    def kill(self, because: str) -> None:
        log.error("Ending worker %d, which %s", self.process.pid, because)
        self.process.kill()

    async def call_or_kill(self, call: Awaitable[None], seconds: float = _HUNG_SECONDS) -> None:
        """A worker that fails the call would differ from the others, so it is ended, and the pool replaces it."""
        try:
            await asyncio.wait_for(call, seconds)
        except ChannelClosed:
            raise
        except (CorkageError, TimeoutError) as error:
            self.kill(f"failed a call: {error}" if str(error) else "hangs")
            raise ChannelClosed from None

    @property
    def is_alive(self) -> bool:
        return not self._channel.closed.done()

    async def _wait_for_exit(self) -> str:
        await self._channel.closed
        self.process.kill()
        return f"ended with {describe_exit(await run_blocking(self.process.wait))} (id {self.process.pid})"

    def load(self, load_id: int, spec: LoadSpec) -> asyncio.Task[ServableInfo]:
        if load_id not in self._loads:
            self._loads[load_id] = asyncio.create_task(self.remote.load(load_id, spec))
        return self._loads[load_id]

    async def unload(self, load_id: int) -> None:
        if load := self._loads.pop(load_id, None):
            load.cancel()
            await asyncio.gather(load, return_exceptions=True)
            with suppress(ChannelClosed):
                await self.remote.unload(load_id)

    async def sync(self, records: Records, specs: Mapping[int, LoadSpec], regions: SharedMemoryRegistry) -> None:
        """Returns at a moment when the worker lacks nothing. Raises LoadError if it cannot load what is served."""
        async with self._syncing:
            while True:
                changes = {name: each for name, each in records.items() if each is not self._published.get(name)}
                ids = (loaded.id for record in changes.values() for loaded in record.resident)
                if self._regions != regions.by_name:
                    # Keeping the regions keeps their descriptors open until the worker has its own.
                    self._regions, folder = dict(regions.by_name), f"/proc/{os.getpid()}/fd"
                    paths = {each: f"{folder}/{file.fileno()}" for each, file in self._regions.values()}
                    await self.call_or_kill(self.remote.set_regions(paths))
                elif load := next((each for n in ids if not _succeeded(each := self.load(n, specs[n]))), None):
                    await asyncio.wait([load])
                    # It is cancelled if its version has been replaced meanwhile.
                    if not load.cancelled():
                        load.result()
                elif changes:
                    self._published |= changes
                    await self.call_or_kill(self.remote.update(changes))
                else:
                    return

    async def usage(self) -> dict[str, Usage]:
        """Nothing is lost if a stuck worker's requests are overlooked, since a replica outlasts its leases."""
        with suppress(ChannelClosed, TimeoutError):
            return await asyncio.wait_for(self.remote.usage(), _SNAPSHOT_SECONDS)
        return {}

    async def picked_answers(self) -> list[PickedAnswer]:
        with suppress(ChannelClosed, TimeoutError):
            return await asyncio.wait_for(self.remote.picked_answers(), _SNAPSHOT_SECONDS)
        return []

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        """A worker that has ended or is stuck counts with what it last said, so that no counter ever falls."""
        with suppress(ChannelClosed, TimeoutError):
            snapshot = await asyncio.wait_for(self.remote.snapshot(name), _SNAPSHOT_SECONDS)
            if name is None:
                self.last_snapshot = snapshot
            else:
                self.last_snapshot.models.update(snapshot.models)
        return self.last_snapshot


def _succeeded(task: asyncio.Task[ServableInfo]) -> bool:
    return task.done() and not task.cancelled() and not task.exception()
