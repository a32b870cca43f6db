"""What a servable is made from, once everything has been fetched and decided. Any process can build one."""

from typing import NamedTuple, Protocol

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.runtime.threads import off_loop
from corkage.servables.graphs.description import Graph
from corkage.servables.graphs.servable import GraphServable
from corkage.servables.graphs.steps import Lease
from corkage.servables.interface import Servable
from corkage.servables.loading import ModelBlueprint, load_model
from corkage.servables.python.instance import Code
from corkage.servables.python.servable import PythonServable


class CodeBlueprint(NamedTuple):
    settings: ModelSettings
    code: Code


class GraphBlueprint(NamedTuple):
    settings: ModelSettings
    graph: Graph
    sources: dict[str, bytes]
    journal: str | None


Blueprint = ModelBlueprint | CodeBlueprint | GraphBlueprint


class Builder(Protocol):
    async def build(self, blueprint: Blueprint) -> Servable:
        """A warm servable. A graph's models have to be served already."""


class OwnBuilder:
    """Builds in this process."""

    def __init__(self, server: ServerSettings, lease: Lease) -> None:
        self._server, self._lease = server, lease

    async def build(self, blueprint: Blueprint) -> Servable:
        settings, max_bytes = blueprint.settings, self._server.max_request_bytes
        if isinstance(blueprint, CodeBlueprint):
            return await PythonServable.start(repr(settings.name), blueprint.code, settings, max_bytes)
        if isinstance(blueprint, GraphBlueprint):
            return await GraphServable.start(
                blueprint.graph, settings, blueprint.sources, blueprint.journal, self._lease, max_bytes
            )
        return await off_loop(lambda: load_model(blueprint, self._server))
