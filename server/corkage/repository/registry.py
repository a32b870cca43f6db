"""The servables of one process, and leases on them. It is used only from the event loop."""

import asyncio
from collections import defaultdict
from typing import Self

from corkage.config.server_settings import ServerSettings
from corkage.repository.load_spec import CodeLoadSpec, GraphLoadSpec, LoadSpec
from corkage.repository.records import LoadedVersion, ModelRecord, Records, find_version
from corkage.runtime.process import return_freed_memory
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.servables.generation.servable import GenerativeLoadSpec
from corkage.servables.graphs.servable import GraphServable
from corkage.servables.interface import Servable
from corkage.servables.loading import load_generative, load_model
from corkage.servables.python.servable import PythonServable
from corkage.telemetry.counters import Counters


class Replica:
    """This process's copy of a loaded version. It is not freed while anyone holds a lease on it."""

    # Both are set when a record first names it.
    loaded: LoadedVersion
    counters: Counters

    def __init__(self, servable: Servable) -> None:
        self.servable, self.leases, self.is_published = servable, 0, False
        self._unused: asyncio.Event | None = None

    def gauges(self) -> dict[str, int]:
        capacity = {"slots": self.servable.slots, "streams": self.servable.engine_streams} if self.is_published else {}
        return {"in_progress": self.leases, **capacity}

    def lease(self) -> Self:
        self.leases += 1
        return self

    def release(self) -> None:
        self.leases -= 1
        if self._unused and not self.leases:
            self._unused.set()

    async def free(self) -> None:
        """Waits for the last lease to end."""

        def drop() -> None:
            # Dropping the last reference runs the engine's destructors, which take too long for the event loop.
            del self.servable
            return_freed_memory()

        if self.leases:
            self._unused = asyncio.Event()
            await self._unused.wait()
        await self.servable.close()
        await run_blocking(drop)


class ModelRegistry:
    """The placement within one process. It builds what it is told to, and finds the replica for each request."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.records: dict[str, ModelRecord] = {}
        # These are by name and version, and so last across reloads.
        self.counters: defaultdict[tuple[str, int], Counters] = defaultdict(Counters)
        self._replicas: dict[int, Replica] = {}
        self._freeing: set[Replica] = set()

    def find(self, name: str, version: str = "") -> LoadedVersion:
        """Looks a version up without keeping it from being unloaded."""
        return find_version(self.records, name, version)

    async def acquire(self, name: str, version: str = "") -> Replica:
        """Leases a version, which is not unloaded until the lease ends. Callers must allow for this to wait."""
        return self._replicas[find_version(self.records, name, version).id].lease()

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        servable = await self._build(spec)
        self._replicas[load_id] = Replica(servable)
        return ServableInfo(
            kind=servable.kind,
            platform=servable.platform,
            inputs=servable.inputs,
            outputs=servable.outputs,
            rt_info=servable.rt_info,
            is_streaming=servable.is_streaming,
            warnings=servable.warnings,
            description=await run_blocking(servable.describe),
            graph=servable.untyped if isinstance(servable, GraphServable) else None,
        )

    async def _build(self, spec: LoadSpec) -> Servable:
        max_bytes = self._settings.max_request_bytes
        if isinstance(spec, CodeLoadSpec):
            return await PythonServable.start(repr(spec.settings.name), spec.code, spec.settings, max_bytes)
        if isinstance(spec, GraphLoadSpec):
            return await GraphServable.start(*spec, self.acquire, max_bytes)
        if isinstance(spec, GenerativeLoadSpec):
            return await run_blocking(lambda: load_generative(spec))
        return await run_blocking(lambda: load_model(spec, self._settings))

    def publish(self, changes: Records) -> None:
        for name, record in changes.items():
            for loaded in self.records.get(name, record).versions.values():
                if replica := self._replicas.get(loaded.id):
                    replica.is_published = False
            self.records[name] = record
            for loaded in record.versions.values():
                replica = self._replicas[loaded.id]
                replica.loaded, replica.is_published = loaded, True
                replica.counters = self.counters[name, loaded.version]
                replica.counters.sources.add(replica)
                replica.servable.count_into(replica.counters)

    async def unload(self, load_id: int) -> None:
        if replica := self._replicas.pop(load_id, None):
            replica.is_published = False
            self._freeing.add(replica)
            await replica.free()
            self._freeing.discard(replica)

    async def close(self) -> None:
        """Frees every servable and ends the processes of Python code, without waiting for leases."""
        replicas = [*self._replicas.values(), *(each for each in self._freeing if each.leases)]
        await asyncio.gather(*(replica.servable.close() for replica in replicas))
        # FastAPI caches its routes for good, and with them this registry, which must not keep the models.
        self._replicas, self._freeing = {}, set()
