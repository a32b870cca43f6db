"""The supervisor's side of one worker: its process, and what it has been told so far."""

import asyncio
import logging
import os
from collections.abc import Mapping, Set
from contextlib import suppress
from itertools import count
from typing import Any

from corkage.errors import CorkageError, LoadError
from corkage.repository.load_spec import GraphLoadSpec
from corkage.repository.registry import ModelRegistry
from corkage.runtime.process import describe_exit, start_module
from corkage.runtime.threads import run_blocking
from corkage.telemetry.counters import MetricsSnapshot
from corkage.tensors.shared_memory import Region, SharedMemoryRegistry
from corkage.workers.messages import ListingState, ServableInfo
from corkage.workers.replicas import Replicas, listing_states
from corkage.workers.rpc import ChannelClosed, RpcChannel

log = logging.getLogger(__name__)

_READING_SECONDS = 5
_HUNG_SECONDS = 60
# An engine may hold the interpreter for as long as it takes to load a large model.
_HUNG_LOADING_SECONDS = 600


class WorkerHandle:
    def __init__(self, handler: object) -> None:
        self.process, connection = start_module("corkage.workers.worker")
        self._channel = RpcChannel(connection, handler)
        self.call = self._channel.call
        self.last_snapshot = MetricsSnapshot()
        self._builds: dict[int, asyncio.Task[ServableInfo]] = {}
        self._published: dict[str, ListingState] = {}
        self._regions: dict[str, Region] = {}
        self._syncing = asyncio.Lock()
        self._watching = asyncio.create_task(self._end_if_hung())

    async def _end_if_hung(self) -> None:
        """It counts its own turns, so that a pause of the whole container is not held against the worker."""
        while not self._channel.closed.done():
            answer = asyncio.gather(self.call("answer"), return_exceptions=True)
            for silent_seconds in count(1):
                await asyncio.sleep(1)
                if answer.done():
                    break
                is_loading = not all(build.done() for build in self._builds.values())
                if silent_seconds >= (_HUNG_LOADING_SECONDS if is_loading else _HUNG_SECONDS):
                    log.error("Ending worker %d, which has not answered for %d s", self.process.pid, silent_seconds)
                    self.process.kill()
                    return

    async def call_or_kill(self, method: str, *arguments: object, seconds: float = _HUNG_SECONDS) -> Any:
        """A worker that does not carry it out would differ from the others, so it is ended, which replaces it."""
        try:
            return await asyncio.wait_for(self.call(method, *arguments), seconds)
        except ChannelClosed:
            raise
        except (CorkageError, TimeoutError) as error:
            log.error("Ending worker %d, which failed to %s: %s", self.process.pid, method, str(error) or "it hangs")
            self.process.kill()
            raise ChannelClosed("A process of the server has ended") from None

    async def ended(self) -> str:
        await asyncio.shield(self._channel.closed)
        self.process.kill()
        return describe_exit(await run_blocking(self.process.wait))

    def build(self, replicas: Replicas) -> asyncio.Task[ServableInfo]:
        if replicas.number not in self._builds:
            self._builds[replicas.number] = asyncio.create_task(self.call("build", replicas.number, replicas.load_spec))
        return self._builds[replicas.number]

    async def free(self, number: int) -> None:
        if build := self._builds.pop(number, None):
            build.cancel()
            await asyncio.gather(build, return_exceptions=True)
            with suppress(ChannelClosed):
                await self.call("free", number)

    async def sync(
        self, registry: ModelRegistry, replicas: Mapping[int, Replicas], regions: SharedMemoryRegistry
    ) -> list[str]:
        """Brings the worker to the present state. Gives the reason for each sound servable that it could not build."""
        async with self._syncing:
            if self._regions != regions.by_name:
                # Kept, so that the descriptors stay open until the worker has its own.
                self._regions, folder = dict(regions.by_name), f"/proc/{os.getpid()}/fd"
                await self.call_or_kill(
                    "set_regions", {r: f"{folder}/{file.fileno()}" for r, file in self._regions.values()}
                )
            failures: dict[int, str] = {}
            while True:
                states = listing_states(registry)
                served = [replicas[each.number] for state in states.values() for each in state.instances.values()]
                if await self._publish(states, replicas, failures.keys()):
                    # A graph that failed may have been waiting for just this.
                    failures = {n: why for n, why in failures.items() if n in replicas and not _is_graph(replicas[n])}
                    continue
                missing = [each for each in served if not self._has(each.number) and each.number not in failures]
                if not missing:
                    return [failures[each.number] for each in served if each.number in failures and not each.error]
                chosen = min(missing, key=_is_graph)
                await asyncio.wait([build := self.build(chosen)])
                if not build.cancelled() and (error := build.exception()):
                    self._builds.pop(chosen.number, None)
                    if not isinstance(error, LoadError):
                        raise error
                    failures[chosen.number] = f"{chosen.load_spec.settings.name!r}: {error}"

    def _has(self, number: int) -> bool:
        build = self._builds.get(number)
        return bool(build and build.done() and not build.cancelled() and not build.exception())

    async def _publish(
        self, states: dict[str, ListingState], replicas: Mapping[int, Replicas], failed: Set[int]
    ) -> bool:
        changes = {}
        for name, state in states.items():
            built = {version: each for version, each in state.instances.items() if self._has(each.number)}
            is_behind = any(v not in built and each.number not in failed for v, each in state.instances.items())
            # What it serves stays until its successor has been built.
            if is_behind and name in self._published:
                continue
            if (own := state._replace(instances=built)) != self._published.get(name):
                changes[name] = own
        if changes:
            self._published |= changes
            for number, error in (await self.call_or_kill("publish", changes)).items():
                if number in replicas:
                    replicas[number].reported_error = error
        return bool(changes)

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        """If it has ended or is stuck, what it last said, so that no counter ever falls."""
        with suppress(ChannelClosed, TimeoutError):
            snapshot: MetricsSnapshot = await asyncio.wait_for(self.call("readings", name), _READING_SECONDS)
            if name is None:
                self.last_snapshot = snapshot
            else:
                self.last_snapshot.models.update(snapshot.models)
        return self.last_snapshot


def _is_graph(replicas: Replicas) -> bool:
    return isinstance(replicas.load_spec, GraphLoadSpec)
