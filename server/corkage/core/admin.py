"""The calls that concern the whole server, whichever of its processes they arrive at."""

from typing import Protocol

from corkage.lifecycle.repository import Repository, RepositoryState
from corkage.serving.load_spec import Placement
from corkage.telemetry.counters import MetricsSnapshot
from corkage.tensors.shared_memory import Registration, SharedMemoryRegistry


class Host(Placement, Protocol):
    """What takes the requests: one serving process, or a pool of workers."""

    regions: SharedMemoryRegistry

    async def listen(self, admin: "Admin") -> list[str]:
        """Opens the ports, and gives their URLs."""

    async def become_ready(self) -> None: ...

    async def flush(self) -> None:
        """Returns once every serving process has the published records and the registered regions."""

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        """The counts of one name, of every name if it is empty, or with None those of the processes too."""

    async def drain(self) -> None:
        """Fails readiness, and goes on serving."""

    async def stop(self) -> None:
        """Closes the ports, lets accepted requests finish, and frees every servable."""


class Admin:
    """Runs beside the repository, and workers call it remotely. A change has reached all of them when it returns."""

    def __init__(self, repository: Repository, host: Host) -> None:
        self._repository, self._host = repository, host

    async def reload(self) -> bool:
        try:
            return await self._repository.reload()
        finally:
            await self._host.flush()

    async def set_loaded(self, name: str, loaded: bool) -> None:
        try:
            await self._repository.set_loaded(name, loaded)
        finally:
            await self._host.flush()

    async def wake(self, name: str, for_graph: bool) -> None:
        await self._repository.residency.wake(name, for_graph=for_graph)
        await self._host.flush()

    async def loadable_names(self) -> list[str]:
        return await self._repository.loadable_names()

    async def repository_state(self) -> RepositoryState:
        return self._repository.state()

    async def register_region(self, registration: Registration) -> None:
        self._host.regions.register(registration)
        await self._host.flush()

    async def unregister_region(self, name: str) -> None:
        self._host.regions.unregister(name)
        await self._host.flush()

    async def snapshot(self, name: str | None) -> MetricsSnapshot:
        return await self._host.snapshot(name)
