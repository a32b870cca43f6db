"""What a servable is built from once everything has been fetched and decided, and where it is then built."""

from functools import partial
from typing import NamedTuple, Protocol

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.servables.graphs.description import Graph
from corkage.servables.graphs.servable import GraphServable
from corkage.servables.interface import Servable
from corkage.servables.loading import ModelLoadSpec, load_model
from corkage.servables.python.instance import Code
from corkage.servables.python.protocol import AnswerHandler
from corkage.servables.python.servable import PythonServable, Surroundings
from corkage.serving.records import Records
from corkage.serving.sampler import PickedAnswer
from corkage.storage.interface import is_remote
from corkage.storage.loaded_files import LoadedFiles
from corkage.tasks.generative import GenerativeLoadSpec


class CodeLoadSpec(NamedTuple):
    settings: ModelSettings
    code: Code


class GraphLoadSpec(NamedTuple):
    settings: ModelSettings
    graph: Graph
    sources: dict[str, bytes]
    journal: str | None


LoadSpec = ModelLoadSpec | CodeLoadSpec | GraphLoadSpec | GenerativeLoadSpec


def files_of(spec: LoadSpec) -> LoadedFiles | None:
    """Blocks. There are none for code, whose spec holds its text, and for files that are already a private copy."""
    if not isinstance(spec, ModelLoadSpec) or spec.is_private:
        return None
    return LoadedFiles(spec.files(), is_download=is_remote(spec.settings.base_path))


async def build_servable(spec: LoadSpec, server: ServerSettings, answer_handler: AnswerHandler) -> Servable:
    surroundings = Surroundings(server.max_request_bytes, partial(answer_handler, spec.settings.name))
    if isinstance(spec, CodeLoadSpec):
        return await PythonServable.start(repr(spec.settings.name), spec.code, spec.settings, surroundings)
    if isinstance(spec, GraphLoadSpec):
        return await GraphServable.start(*spec, surroundings)
    if isinstance(spec, GenerativeLoadSpec):
        return await run_blocking(spec.build)
    return await run_blocking(lambda: load_model(spec, server))


class Usage(NamedTuple):
    """Whether a model has a request running or waiting, and when it last had one."""

    is_busy: bool = False
    # This is by the monotonic clock, which all processes of a machine share.
    last_used: float = 0

    def merged(self, other: "Usage | None") -> "Usage":
        return Usage(self.is_busy or other.is_busy, max(self.last_used, other.last_used)) if other else self


class Placement(Protocol):
    """Where servables live: in this process or in every worker. The repository decides, and a placement applies."""

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        """Builds and warms up a servable, which takes no requests until a published record names its id."""

    def publish(self, changes: Records) -> None:
        """Replaces the records of these names."""

    async def unload(self, load_id: int) -> None:
        """Waits for the servable's last request and frees it. It also cleans up after a load that did not finish."""

    async def usage(self) -> dict[str, Usage]:
        """The usage of each name that has a servable or a waiting caller."""

    async def picked_answers(self) -> list[PickedAnswer]:
        """Those that have been picked for spot checks since this was last asked."""
