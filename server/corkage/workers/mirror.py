"""A worker's catalog, which follows the supervisor's."""

import asyncio
import logging

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.errors import LoadError
from corkage.repository.load_spec import Blueprint, OwnBuilder
from corkage.repository.registry import Catalog, Instance, Listing
from corkage.runtime.threads import off_loop
from corkage.servables.interface import Servable
from corkage.telemetry.counters import Kind
from corkage.workers.messages import ListingState, Traits

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, settings: ServerSettings) -> None:
        self.catalog = Catalog()
        self._builder = OwnBuilder(settings, self.catalog.lease)
        # Each by its number. A servable moves to the second when it is first published.
        self._unpublished: dict[int, Servable] = {}
        self._instances: dict[int, Instance] = {}

    async def build(self, number: int, blueprint: Blueprint) -> Traits:
        try:
            servable = self._unpublished[number] = await self._builder.build(blueprint)
            described = await off_loop(servable.describe)
            return Traits(
                servable.platform, servable.kind, servable.inputs, servable.streams, servable.warnings, described
            )
        except LoadError:
            raise
        except Exception as error:
            log.debug("Loading %r raised", blueprint.settings.name, exc_info=True)
            raise LoadError(plain_message(error)) from None

    def publish(self, changes: dict[str, ListingState]) -> dict[int, LoadError | None]:
        """Gives each graph's fault, by its number."""
        for name, state in changes.items():
            listing = self.catalog.listings.setdefault(name, Listing())
            listing.statuses, listing.fault, listing.wanted = state.statuses, state.fault, state.wanted
            for version in listing.instances.keys() - state.instances.keys():
                listing.publish(version, None)
            for version, (number, recipe, verification) in state.instances.items():
                if servable := self._unpublished.pop(number, None):
                    self._instances[number] = Instance(
                        version, recipe, servable, listing.counters[version], verification
                    )
                    listing.publish(version, self._instances[number])
            listing.kinds = state.kinds
        return self._follow_models()

    def _follow_models(self) -> dict[int, LoadError | None]:
        graphs = {
            number: each.servable
            for number, each in self._instances.items()
            if each.capacity and each.servable.kind is not Kind.MODEL
        }
        # A graph may use another, so a change takes a round for each level.
        for _ in graphs:
            before = [bool(graph.fault) for graph in graphs.values()]
            for graph in graphs.values():
                graph.follow_models()
            if before == [bool(graph.fault) for graph in graphs.values()]:
                break
        return {number: graph.fault for number, graph in graphs.items()}

    async def free(self, number: int) -> None:
        if servable := self._unpublished.pop(number, None):
            await servable.close()
        elif instance := self._instances.pop(number, None):
            await instance.free()

    async def close(self) -> None:
        servables = [*self._unpublished.values(), *(each.servable for each in self._instances.values())]
        await asyncio.gather(*(servable.close() for servable in servables))
