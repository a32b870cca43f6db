"""A worker process: it serves on the shared ports, and does as the supervisor says."""

import gc
import os
import socket
from io import FileIO

import uvloop

from corkage import __version__
from corkage.api.listeners import Listeners, Sockets
from corkage.api.transport.auth import ApiKey
from corkage.config.server_settings import ServerSettings
from corkage.core.service import Service
from corkage.errors import LoadError
from corkage.repository.load_spec import LoadSpec
from corkage.repository.readings import take_snapshot
from corkage.runtime.process import connect_to_parent, exit_at_once, return_freed_memory, tune_process
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.logs import configure_logging
from corkage.telemetry.traces import configure_traces
from corkage.tensors.shared_memory import Region, Registration, SharedMemoryRegistry
from corkage.workers.messages import ListingState, ServableInfo
from corkage.workers.mirror import Mirror
from corkage.workers.rpc import RpcChannel


class _SupervisorsControl:
    def __init__(self, channel: RpcChannel) -> None:
        self._call = channel.call

    async def reload(self) -> bool:
        return bool(await self._call("reload"))

    async def set_loaded(self, name: str, *, loaded: bool) -> None:
        await self._call("set_loaded", name, loaded)

    async def loadable_names(self) -> list[str]:
        return list(await self._call("loadable_names"))

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        snapshot: MetricsSnapshot = await self._call("readings", name)
        return snapshot


class _SupervisorsRegions(SharedMemoryRegistry):
    def __init__(self, channel: RpcChannel, *, allowed: bool) -> None:
        super().__init__(allowed=allowed)
        self._call = channel.call

    async def register(self, registration: Registration) -> None:
        await self._call("register", registration)

    async def unregister(self, name: str) -> None:
        await self._call("unregister", name)


class Worker:
    """The supervisor calls these."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel = RpcChannel(connection, self)
        self._listeners: Listeners | None = None

    async def configure(self, settings: ServerSettings, key: ApiKey | None) -> None:
        configure_logging(settings.log_level, settings.log_path, settings.log_format)
        configure_traces(__version__)
        self._mirror, self._key = Mirror(settings), key
        regions = _SupervisorsRegions(self.channel, allowed=settings.allow_shared_memory)
        self._service = Service(self._mirror.registry, _SupervisorsControl(self.channel), regions, settings)

    async def listen(self) -> None:
        self._listeners = Listeners(self._service, Sockets.of(self._service.settings, shared=True), self._key)
        await self._listeners.start()

    async def answer(self) -> None:
        """Shows that the event loop turns."""

    async def build(self, number: int, load_spec: LoadSpec) -> ServableInfo:
        return await self._mirror.build(number, load_spec)

    async def publish(self, changes: dict[str, ListingState]) -> dict[int, LoadError | None]:
        return self._mirror.publish(changes)

    async def free(self, number: int) -> None:
        await self._mirror.free(number)

    async def set_regions(self, paths: dict[Registration, str]) -> None:
        """The paths lead to the supervisor's descriptors, since a client may unlink what it has registered."""
        regions = self._service.regions

        def region(registration: Registration, path: str) -> Region:
            known = regions.by_name.get(registration.name)
            is_same = known and known.registration == registration
            if known and is_same and os.path.samestat(os.fstat(known.file.fileno()), os.stat(path)):
                return known
            return Region(registration, FileIO(path, "r+"))

        regions.by_name = {each.name: region(each, path) for each, path in paths.items()}

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        return take_snapshot(self._mirror.registry, name)

    async def become_ready(self) -> None:
        return_freed_memory()
        gc.freeze()
        self._service.started.set()

    async def drain(self) -> None:
        if self._listeners:
            await self._listeners.drain()

    async def stop(self) -> None:
        if self._listeners:
            await self._listeners.stop()
        await self._mirror.close()


async def _work(connection: socket.socket) -> None:
    await Worker(connection).channel.closed
    exit_at_once(0)


if __name__ == "__main__":
    tune_process()
    uvloop.run(_work(connect_to_parent()))
