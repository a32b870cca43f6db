"""What a servable is made from, once everything has been fetched and decided. Any process can build one."""

from typing import NamedTuple, Protocol

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.runtime.threads import run_blocking
from corkage.servables.graphs.description import Graph
from corkage.servables.graphs.servable import GraphServable
from corkage.servables.graphs.steps import Lease
from corkage.servables.interface import Servable
from corkage.servables.loading import ModelLoadSpec, load_model
from corkage.servables.python.instance import Code
from corkage.servables.python.servable import PythonServable


class CodeLoadSpec(NamedTuple):
    settings: ModelSettings
    code: Code


class GraphLoadSpec(NamedTuple):
    settings: ModelSettings
    graph: Graph
    sources: dict[str, bytes]
    journal: str | None


LoadSpec = ModelLoadSpec | CodeLoadSpec | GraphLoadSpec


class Builder(Protocol):
    async def build(self, load_spec: LoadSpec) -> Servable:
        """A warm servable. A graph's models have to be served already."""


class LocalBuilder:
    """Builds in this process."""

    def __init__(self, server: ServerSettings, lease: Lease) -> None:
        self._server, self._lease = server, lease

    async def build(self, load_spec: LoadSpec) -> Servable:
        settings, max_bytes = load_spec.settings, self._server.max_request_bytes
        if isinstance(load_spec, CodeLoadSpec):
            return await PythonServable.start(repr(settings.name), load_spec.code, settings, max_bytes)
        if isinstance(load_spec, GraphLoadSpec):
            return await GraphServable.start(
                load_spec.graph, settings, load_spec.sources, load_spec.journal, self._lease, max_bytes
            )
        return await run_blocking(lambda: load_model(load_spec, self._server))
