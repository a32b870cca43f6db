"""The program of a worker: a serving process on the shared ports, which does as the supervisor says."""

import os
import socket
from io import FileIO

import uvloop

from corkage.api.listeners import Sockets
from corkage.api.transport.auth import ApiKey
from corkage.config.server_settings import ServerSettings
from corkage.core.admin import Admin
from corkage.engines.failures import as_load_error
from corkage.runtime.process import connect_to_parent, exit_at_once, freeze_heap, tune_process
from corkage.servables.descriptions import ServableInfo
from corkage.serving.load_spec import LoadSpec
from corkage.serving.records import Records
from corkage.telemetry.logs import configure_logging
from corkage.tensors.shared_memory import Region, Registration
from corkage.workers.rpc import RpcChannel
from corkage.workers.serving_process import ServingProcess


class Worker(ServingProcess):
    """What the supervisor may call. A worker decides nothing, and passes calls for the whole server on to `admin`."""

    def __init__(self, settings: ServerSettings, admin: Admin) -> None:
        super().__init__(settings)
        self._admin = admin

    async def share_ports(self, key: ApiKey | None) -> None:
        await self.listen_on(Sockets.of(self._settings, shared=True), self._admin, key)

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        with as_load_error():
            return await super().load(load_id, spec)

    async def update(self, changes: Records) -> None:
        self.publish(changes)

    async def set_regions(self, paths: dict[Registration, str]) -> None:
        """The paths lead to the supervisor's descriptors, since a client may unlink what it has registered."""

        def region(registration: Registration, path: str) -> Region:
            known = self.regions.by_name.get(registration.name)
            is_same = known and known.registration == registration
            if known and is_same and os.path.samestat(os.fstat(known.file.fileno()), os.stat(path)):
                return known
            return Region(registration, FileIO(path, "r+"))

        self.regions.by_name = {each.name: region(each, path) for each, path in paths.items()}

    async def become_ready(self) -> None:
        freeze_heap()
        await super().become_ready()


async def _work(connection: socket.socket) -> None:
    def greet(settings: ServerSettings) -> Worker:
        configure_logging(settings.log_level, settings.log_path, settings.log_format)
        return Worker(settings, channel.peer)

    channel: RpcChannel[Admin] = RpcChannel(connection, greet)
    await channel.closed
    exit_at_once(0)


if __name__ == "__main__":
    tune_process()
    uvloop.run(_work(connect_to_parent()))
