"""The core that every protocol calls. It knows no transport: plain values go in, and come out or raise."""

import asyncio
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from corkage import __version__
from corkage.config.server_settings import ServerSettings
from corkage.engines.inventory import describe_devices
from corkage.errors import InvalidRequest, NotFound, NotLoaded, brief, suggestion
from corkage.repository import reports
from corkage.repository.loader import off_loop
from corkage.repository.manager import Repository
from corkage.servables import descriptions
from corkage.servables.interface import InferRequest, InferResponse, Parameters, Servable
from corkage.tensors.tensor import Tensor

EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "parameters", "schedule_policy"]

_NO_SEQUENCES = "stateful sequences are not supported; pass the state as an input and an output of the model"
_NO_SHARED_MEMORY = "shared memory is not supported; send the tensor as binary data"
_UNSUPPORTED_PARAMETERS = {
    "sequence_id": _NO_SEQUENCES,
    "sequence_start": _NO_SEQUENCES,
    "sequence_end": _NO_SEQUENCES,
    "shared_memory_region": _NO_SHARED_MEMORY,
    "classification": "it is not supported; ask for the scores themselves",
}
_name = attrgetter("name")


def refuse_unsupported(parameters: Parameters) -> None:
    """For the parameters of a request or of a tensor. Ignoring these would give another answer than was asked for."""
    for key in parameters.keys() & _UNSUPPORTED_PARAMETERS:
        if parameters[key]:
            raise InvalidRequest(f"Invalid parameter {key} - {_UNSUPPORTED_PARAMETERS[key]}")


class Service:
    def __init__(self, repository: Repository, settings: ServerSettings) -> None:
        self.repository, self.settings = repository, settings
        self._catalog = repository.catalog
        # Start-up has ended, by finishing or by being interrupted.
        self.started = asyncio.Event()
        self.stopping = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started.is_set() and not self.stopping.is_set()

    async def infer(self, request: InferRequest) -> InferResponse:
        with self._catalog.lease(request.model_name, request.model_version) as instance:
            names = _requested_outputs(request, instance.servable)
            outputs = await instance.servable.infer(request)
        return InferResponse(request.model_name, instance.version, request.id, _select(outputs, names))

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "corkage", "version": __version__, "extensions": EXTENSIONS}

    def require_model_ready(self, name: str, version: str) -> None:
        self._catalog.lease(name, version)

    def is_model_ready(self, name: str, version: str) -> bool:
        """Raises NotFound for a model or version that was never known."""
        try:
            self.require_model_ready(name, version)
        except NotLoaded:
            return False
        except NotFound:
            listing = self._catalog.listings.get(name)
            if listing and version and int(version) in listing.statuses:
                return False
            raise
        return True

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        servable = self._catalog.lease(name, version).servable
        versions = [str(number) for number in sorted(self._catalog.listings[name].instances)]
        return {"name": name, "versions": versions, **descriptions.metadata(servable)}

    async def model_config(self, name: str, version: str) -> dict[str, Any]:
        with self._catalog.lease(name, version) as instance:
            return await off_loop(lambda: descriptions.triton_config(instance.servable, instance.settings))

    async def model_runtime(self, name: str, version: str) -> dict[str, Any]:
        with self._catalog.lease(name, version) as instance:
            runtime = await off_loop(lambda: descriptions.runtime(instance.servable))
        return {"name": name, "version": instance.version, **runtime}

    async def devices(self) -> dict[str, Any]:
        return await off_loop(describe_devices)

    def config_status(self) -> dict[str, Any]:
        return reports.config_status(self._catalog)

    async def repository_index(self, *, only_ready: bool) -> list[dict[str, str]]:
        return reports.repository_index(self._catalog, await self.repository.loadable_names(), only_ready=only_ready)

    async def set_loaded(self, name: str, parameters: Collection[str], *, loaded: bool) -> None:
        for key in set(parameters) - {"unload_dependents"}:
            raise InvalidRequest(
                f"Invalid parameter {brief(key)} - a model's config and files cannot be sent with the call; "
                "put them in the config file or the repository"
            )
        await self.repository.set_loaded(name, loaded=loaded)


def _requested_outputs(request: InferRequest, servable: Servable) -> dict[str, str]:
    """The requested outputs, each with the name that the servable gives it."""
    names: dict[str, str] = {}
    for name in request.output_names:
        port = servable.outputs.find(name)
        if port is None:
            hint = suggestion(name, map(_name, servable.outputs))
            raise InvalidRequest(f"Invalid output name - Expected: {servable.outputs}; Actual: {brief(name)}{hint}")
        if name in names:
            raise InvalidRequest(f"Invalid output name - {brief(name)} is requested twice")
        names[name] = port.name
    return names


def _select(outputs: list[Tensor], names: dict[str, str]) -> list[Tensor]:
    if not names:
        return outputs if len(outputs) == 1 else sorted(outputs, key=_name)
    by_name = {tensor.name: tensor for tensor in outputs}
    return [by_name[own].renamed(requested) for requested, own in names.items()]
