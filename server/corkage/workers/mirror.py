"""A worker's catalog, which follows the supervisor's."""

import asyncio
import logging

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.errors import LoadError
from corkage.repository.load_spec import LoadSpec, LocalBuilder
from corkage.repository.registry import LoadedVersion, ModelRecord, ModelRegistry
from corkage.runtime.threads import run_blocking
from corkage.servables.interface import Servable
from corkage.telemetry.counters import ServableKind
from corkage.workers.messages import ListingState, ServableInfo

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, settings: ServerSettings) -> None:
        self.registry = ModelRegistry()
        self._builder = LocalBuilder(settings, self.registry.lease)
        # Each by its number. A servable moves to the second when it is first published.
        self._unpublished: dict[int, Servable] = {}
        self._instances: dict[int, LoadedVersion] = {}

    async def build(self, number: int, load_spec: LoadSpec) -> ServableInfo:
        try:
            servable = self._unpublished[number] = await self._builder.build(load_spec)
            described = await run_blocking(servable.describe)
            return ServableInfo(
                servable.platform, servable.kind, servable.inputs, servable.is_streaming, servable.warnings, described
            )
        except LoadError:
            raise
        except Exception as error:
            log.debug("Loading %r raised", load_spec.settings.name, exc_info=True)
            raise LoadError(plain_message(error)) from None

    def publish(self, changes: dict[str, ListingState]) -> dict[int, LoadError | None]:
        """Gives each graph's fault, by its number."""
        for name, state in changes.items():
            record = self.registry.records.setdefault(name, ModelRecord())
            record.statuses, record.error, record.wanted = state.statuses, state.error, state.wanted
            for version in record.instances.keys() - state.instances.keys():
                record.publish(version, None)
            for version, (number, spec, verification) in state.instances.items():
                if servable := self._unpublished.pop(number, None):
                    self._instances[number] = LoadedVersion(
                        version, spec, servable, record.counters[version], verification
                    )
                    record.publish(version, self._instances[number])
            record.kinds = state.kinds
        return self._follow_models()

    def _follow_models(self) -> dict[int, LoadError | None]:
        graphs = {
            number: each.servable
            for number, each in self._instances.items()
            if each.capacity and each.servable.kind is not ServableKind.MODEL
        }
        # A graph may use another, so a change takes a round for each level.
        for _ in graphs:
            before = [bool(graph.error) for graph in graphs.values()]
            for graph in graphs.values():
                graph.follow_models()
            if before == [bool(graph.error) for graph in graphs.values()]:
                break
        return {number: graph.error for number, graph in graphs.items()}

    async def free(self, number: int) -> None:
        if servable := self._unpublished.pop(number, None):
            await servable.close()
        elif instance := self._instances.pop(number, None):
            await instance.free()

    async def close(self) -> None:
        servables = [*self._unpublished.values(), *(each.servable for each in self._instances.values())]
        await asyncio.gather(*(servable.close() for servable in servables))
