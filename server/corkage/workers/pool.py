"""The supervisor's workers. It builds through them, keeps them in step with its catalog, and replaces the dead."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from corkage.api.transport.auth import ApiKey
from corkage.api.transport.sockets import GRACE_SECONDS
from corkage.config.config_file import Entry
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError, CorkageError, LoadError
from corkage.repository.load_spec import Blueprint, GraphBlueprint
from corkage.repository.manager import Repository
from corkage.runtime.process import exit_at_once
from corkage.runtime.threads import off_loop
from corkage.servables.interface import Servable
from corkage.telemetry.counters import Readings
from corkage.tensors.shared_memory import Regions, Registration
from corkage.workers.handle import Member
from corkage.workers.messages import Traits
from corkage.workers.replicas import Replicas
from corkage.workers.rpc import LinkClosed

log = logging.getLogger(__name__)

# A worker that lived for less is replaced only after a pause, which doubles up to the same length.
_SETTLED_SECONDS = 30
_SPARE_SECONDS = 4


class Crew:
    def __init__(self, settings: ServerSettings, entries: Sequence[Entry] | None, key: ApiKey | None) -> None:
        self.repository = Repository(settings, entries, self)
        self._settings, self._key = settings, key
        self._regions = Regions(allowed=settings.allow_shared_memory)
        self._replicas: dict[int, Replicas] = {}
        self._numbers = count()
        # All that live, and those among them that take requests.
        self._members: set[Member] = set()
        self._serving: set[Member] = set()
        self._joined = asyncio.Event()
        self._of_the_dead = Readings()
        self._tasks: list[asyncio.Task[None]] = []
        self._is_ready = False

    # As a front.

    async def start(self) -> None:
        members = [self._new_member() for _ in range(self._settings.workers)]
        try:
            await asyncio.gather(*map(self._induct, members))
        except LinkClosed:
            raise ConfigError("a worker ended as it started") from None
        self._tasks = [asyncio.create_task(work) for work in (self._follow_changes(), *map(self._keep_place, members))]

    async def become_ready(self) -> None:
        await self._sync()
        self._is_ready = True
        await self._tell_all("become_ready", _SETTLED_SECONDS)

    async def drain(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._tell_all("drain", _SPARE_SECONDS)

    async def stop(self) -> None:
        await self._tell_all("stop", GRACE_SECONDS + _SPARE_SECONDS)
        self._serving.clear()
        for member in self._members:
            member.process.kill()
        await asyncio.gather(*(member.ended() for member in self._members))
        # Also those that were still loading.
        await asyncio.gather(*(replicas.close() for replicas in self._replicas.values()))

    # As the repository's builder.

    async def build(self, blueprint: Blueprint) -> Servable:
        replicas = Replicas(number := next(self._numbers), blueprint, self._free)
        self._replicas[number] = replicas
        try:
            await off_loop(replicas.copy_files)
            replicas.take_on(await self._build_everywhere(replicas))
        except BaseException as error:
            await asyncio.shield(replicas.close())
            if isinstance(error, LinkClosed):
                raise LoadError("a worker ended while it was loading") from None
            raise
        return replicas

    async def _build_everywhere(self, replicas: Replicas) -> Traits:
        while True:
            if isinstance(replicas.blueprint, GraphBlueprint):
                await self._sync()
            if self._serving:
                break
            self._joined.clear()
            await self._joined.wait()
        first, *others = self._serving
        if self._settings.cache_dir:
            # OpenVINO does not keep two processes from writing one cache file. The others then only read it.
            await first.build(replicas)
        traits = await asyncio.gather(*(member.build(replicas) for member in (first, *others)))
        return traits[0]

    async def _free(self, number: int) -> None:
        await self._sync()
        await asyncio.gather(*(member.free(number) for member in self._members))
        self._replicas.pop(number, None)

    # What a worker may ask for. Each change has reached every worker when the call returns.

    async def reload(self) -> bool:
        try:
            return await self.repository.reload()
        finally:
            await self._sync()

    async def set_loaded(self, name: str, loaded: bool) -> None:
        try:
            await self.repository.set_loaded(name, loaded=loaded)
        finally:
            await self._sync()

    async def loadable_names(self) -> list[str]:
        return await self.repository.loadable_names()

    async def register(self, registration: Registration) -> None:
        await self._regions.register(registration)
        await self._sync()

    async def unregister(self, name: str) -> None:
        await self._regions.unregister(name)
        await self._sync()

    async def readings(self, name: str | None) -> Readings:
        total = await self.repository.readings(name)
        total.merge(self._of_the_dead, name)
        for readings in await asyncio.gather(*(member.readings(name) for member in self._serving)):
            total.merge(readings, name)
        return total

    # Keeping them in step.

    async def _follow_changes(self) -> None:
        while True:
            await self.repository.catalog.changed.wait()
            self.repository.catalog.changed.clear()
            await self._sync()

    async def _sync(self) -> None:
        async def sync(member: Member) -> None:
            # Shielded, since a worker that was told half would stay so.
            with suppress(LinkClosed):
                for failure in await asyncio.shield(
                    member.sync(self.repository.catalog, self._replicas, self._regions)
                ):
                    log.error("Ending worker %d, which cannot serve %s", member.process.pid, failure)
                    member.process.kill()

        await asyncio.gather(*map(sync, self._serving))
        changed = [each for each in self._replicas.values() if str(each.fault) != str(each.reported_fault)]
        for graph in (each.blueprint.graph for each in changed if isinstance(each.blueprint, GraphBlueprint)):
            for model in graph.models:
                self.repository.swapped(model)
        # Also if nothing is left to change here: another call may have just done it, and not yet told the workers.
        if any(isinstance(each.blueprint, GraphBlueprint) for each in self._replicas.values()):
            await asyncio.gather(*map(sync, self._serving))

    async def _tell_all(self, method: str, seconds: float) -> None:
        await asyncio.gather(
            *(member.order(method, seconds=seconds) for member in self._serving), return_exceptions=True
        )

    def _new_member(self) -> Member:
        self._members.add(member := Member(self))
        return member

    async def _induct(self, member: Member) -> None:
        """It takes requests only once it serves all that the others do."""
        await member.call("configure", self._settings, self._key)
        failures = await member.sync(self.repository.catalog, self._replicas, self._regions)
        if failures:
            raise LoadError("; ".join(failures))
        self._serving.add(member)
        self._joined.set()
        if self._is_ready:
            await member.call("become_ready")
        await member.call("listen")

    async def _keep_place(self, member: Member) -> None:
        pause = 0.0
        while True:
            since, ending = time.monotonic(), await member.ended()
            self._serving.discard(member)
            self._members.discard(member)
            self._of_the_dead.merge(member.last_readings.without_levels())
            log.error("Worker %d ended with %s; starting another", member.process.pid, ending)
            pause = 0 if time.monotonic() - since > _SETTLED_SECONDS else min(2 * pause or 0.1, _SETTLED_SECONDS)
            await asyncio.sleep(pause)
            member = await self._start_another()

    async def _start_another(self) -> Member:
        while True:
            try:
                member = self._new_member()
                break
            except OSError as error:
                log.error("A worker cannot be started: %s", error)
                await asyncio.sleep(_SETTLED_SECONDS)
        try:
            await self._induct(member)
            log.info("Worker %d is serving", member.process.pid)
        except CorkageError as error:
            log.error("Worker %d cannot take over: %s", member.process.pid, error)
            member.process.kill()
            if isinstance(error, LoadError) and not self._serving:
                log.error("No worker is left; exiting, so that the server can be started afresh")
                exit_at_once(1)
        return member
