"""The program of a worker: a serving process on the shared ports, which does as the supervisor says."""

import os
import socket
from io import FileIO

import uvloop

from corkage.api.listeners import Sockets
from corkage.api.transport.auth import ApiKey
from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.repository.load_spec import LoadSpec
from corkage.repository.loader import as_load_error
from corkage.repository.records import Records, ServableInfo
from corkage.runtime.process import connect_to_parent, exit_at_once, freeze_heap, tune_process
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.logs import configure_logging
from corkage.tensors.shared_memory import Region, Registration
from corkage.workers.rpc import RpcChannel
from corkage.workers.serving_process import ServingProcess


class Worker:
    """What the supervisor may call. Nothing that a worker returns changes what the repository decides afterwards."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel: RpcChannel[Admin] = RpcChannel(connection, self)

    async def configure(self, settings: ServerSettings) -> None:
        configure_logging(settings.log_level, settings.log_path, settings.log_format)
        self._settings, self._process = settings, ServingProcess(settings)

    async def listen(self, key: ApiKey | None) -> None:
        await self._process.listen_on(Sockets.of(self._settings, shared=True), self.channel.peer, key)

    async def ping(self) -> None:
        """An answer shows that the event loop turns."""

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        with as_load_error(spec.settings):
            return await self._process.load(load_id, spec)

    async def publish(self, changes: Records) -> None:
        self._process.publish(changes)

    async def unload(self, load_id: int) -> None:
        await self._process.unload(load_id)

    async def set_regions(self, paths: dict[Registration, str]) -> None:
        """The paths lead to the supervisor's descriptors, since a client may unlink what it has registered."""
        regions = self._process.regions

        def region(registration: Registration, path: str) -> Region:
            known = regions.by_name.get(registration.name)
            is_same = known and known.registration == registration
            if known and is_same and os.path.samestat(os.fstat(known.file.fileno()), os.stat(path)):
                return known
            return Region(registration, FileIO(path, "r+"))

        regions.by_name = {each.name: region(each, path) for each, path in paths.items()}

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        return await self._process.snapshot(name)

    async def become_ready(self) -> None:
        freeze_heap()
        await self._process.become_ready()

    async def drain(self) -> None:
        await self._process.drain()

    async def stop(self) -> None:
        await self._process.stop()


async def _work(connection: socket.socket) -> None:
    await Worker(connection).channel.closed
    exit_at_once(0)


if __name__ == "__main__":
    tune_process()
    uvloop.run(_work(connect_to_parent()))
