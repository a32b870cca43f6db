"""What a servable is built from once everything has been fetched and decided, and where it is then built."""

from typing import NamedTuple, Protocol

from corkage.config.model_settings import ModelSettings
from corkage.repository.records import Records
from corkage.servables.descriptions import ServableInfo
from corkage.servables.generation.servable import GenerativeLoadSpec
from corkage.servables.graphs.description import Graph
from corkage.servables.loading import ModelLoadSpec
from corkage.servables.python.instance import Code


class CodeLoadSpec(NamedTuple):
    settings: ModelSettings
    code: Code


class GraphLoadSpec(NamedTuple):
    settings: ModelSettings
    graph: Graph
    sources: dict[str, bytes]
    journal: str | None


LoadSpec = ModelLoadSpec | CodeLoadSpec | GraphLoadSpec | GenerativeLoadSpec


class Placement(Protocol):
    """Where servables live: in this process or in every worker. The repository decides, and a placement applies."""

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        """Builds and warms up a servable, which takes no requests until a published record names its id."""

    def publish(self, changes: Records) -> None:
        """Replaces the records of these names."""

    async def unload(self, load_id: int) -> None:
        """Waits for the servable's last request and frees it. It also cleans up after a load that did not finish."""
