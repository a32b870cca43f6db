"""The core that every protocol calls. It knows no transport: plain values go in, and come out or raise."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from operator import attrgetter
from typing import Any, Self

from corkage import __version__
from corkage.config.server_settings import ServerSettings
from corkage.engines.inventory import describe_devices
from corkage.errors import InvalidRequest, NotFound, NotLoaded, brief, suggestion
from corkage.repository import reports
from corkage.repository.catalog import Instance
from corkage.repository.manager import Repository
from corkage.servables import descriptions
from corkage.servables.interface import (
    FINAL_RESPONSE,
    TIMESTAMP,
    WANTS_EMPTY_FINAL_RESPONSE,
    InferRequest,
    InferResponse,
    Parameters,
    Reply,
    Servable,
    Session,
)
from corkage.servables.threads import off_loop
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
            parameters = {TIMESTAMP: request.timestamp()} if instance.servable.has_timestamps else None
            outputs = await instance.servable.infer(request)
        selected = _select(outputs, names)
        if len(selected) < len(names):
            missing = next(name for name in names if name not in map(_name, selected))
            given = ", ".join(sorted(map(_name, outputs))) or "none"
            raise InvalidRequest(f"Invalid output name - Expected: {given}; Actual: {brief(missing)}")
        return InferResponse(request.model_name, instance.version, request.id, selected, parameters)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Any number of responses to one request. The servable advances only as they are taken."""
        with self._catalog.lease(request.model_name, request.model_version) as instance:
            _requested_outputs(request, instance.servable)
            async with aclosing(instance.servable.stream(request)) as replies:
                async for reply in replies:
                    if response := _as_response(reply, instance):
                        yield response

    def open_conversation(self, name: str, version: str) -> "Conversation | None":
        """None unless the servable keeps state for a stream. Enter the result before the next `await`."""
        instance = self._catalog.lease(name, version)
        session = instance.servable.open_session()
        return Conversation(name, instance, session) if session else None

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


class Conversation:
    """A client's stream to one instance, which it keeps to the end, even past a reload."""

    def __init__(self, name: str, instance: Instance, session: Session) -> None:
        self._name, self._instance, self._session = name, instance, session
        self.end_input = session.end_input

    def __enter__(self) -> Self:
        self._instance.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        self._instance.__exit__()

    async def send(self, request: InferRequest) -> None:
        if request.model_name != self._name or request.model_version not in ("", "0", self._instance.version):
            raise InvalidRequest(
                f"Invalid model name or version - Expected: {self._name!r} version {self._instance.version}, as the "
                f"stream began; Actual: {brief(request.model_name)} version {brief(request.model_version)}"
            )
        _requested_outputs(request, self._instance.servable)
        await self._session.send(request)

    async def responses(self) -> AsyncGenerator[InferResponse, None]:
        async for reply in self._session.replies():
            if response := _as_response(reply, self._instance):
                yield response


def _as_response(reply: Reply, instance: Instance) -> InferResponse | None:
    request = reply.request
    outputs = _select(reply.outputs, _requested_outputs(request, instance.servable))
    # OVMS's clients take every reply for an output, so one that only marks the end has to be asked for.
    if not outputs and not (reply.is_final and request.parameters.get(WANTS_EMPTY_FINAL_RESPONSE)):
        return None
    parameters: dict[str, int] = {FINAL_RESPONSE: reply.is_final}
    if reply.timestamp is not None:
        parameters[TIMESTAMP] = reply.timestamp
    return InferResponse(request.model_name, instance.version, request.id, outputs, parameters)


def _requested_outputs(request: InferRequest, servable: Servable) -> dict[str, str]:
    """The requested outputs, each with the name that the servable gives it."""
    names: dict[str, str] = {}
    for name in request.output_names:
        port = servable.outputs.find(name)
        if port is None and servable.outputs:
            hint = suggestion(name, map(_name, servable.outputs))
            raise InvalidRequest(f"Invalid output name - Expected: {servable.outputs}; Actual: {brief(name)}{hint}")
        if name in names:
            raise InvalidRequest(f"Invalid output name - {brief(name)} is requested twice")
        names[name] = port.name if port else name
    return names


def _select(outputs: list[Tensor], names: dict[str, str]) -> list[Tensor]:
    if not names:
        return outputs if len(outputs) == 1 else sorted(outputs, key=_name)
    by_name = {tensor.name: tensor for tensor in outputs}
    return [by_name[own].renamed(requested) for requested, own in names.items() if own in by_name]
