"""The core that every protocol calls. It knows no transport: plain values go in, and come out or raise."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any, Self

from corkage import __version__
from corkage.config.server_settings import ServerSettings
from corkage.engines.inventory import describe_devices
from corkage.errors import InvalidRequest, NotFound, NotLoaded, brief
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
    Reply,
    Session,
)
from corkage.servables.selection import check_wanted, select
from corkage.servables.threads import off_loop

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]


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
            servable, started = instance.servable, time.monotonic()
            try:
                if request.outputs:
                    check_wanted(request.outputs, servable)
                parameters = {TIMESTAMP: request.timestamp()} if servable.has_timestamps else None
                outputs = select(await servable.infer(request), request.outputs, servable, is_whole=True)
            except BaseException:
                instance.counters.failed.add(time.monotonic() - started)
                raise
            instance.counters.succeeded.add(time.monotonic() - started)
        return InferResponse(request.model_name, instance.version, request.id, outputs, parameters)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """Any number of responses to one request. The servable advances only as they are taken."""
        with self._catalog.lease(request.model_name, request.model_version) as instance:
            started, tally = time.monotonic(), instance.counters.failed
            try:
                check_wanted(request.outputs, instance.servable)
                async with aclosing(instance.servable.stream(request)) as replies:
                    async for reply in replies:
                        response = _as_response(reply, instance)
                        if reply.is_final:
                            tally = instance.counters.succeeded
                        if response:
                            yield response
            finally:
                tally.add(time.monotonic() - started)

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

    def statistics(self, name: str = "", version: str = "") -> dict[str, Any]:
        return reports.statistics(self._catalog, name, version)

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
        # When each unanswered request came. The session keeps it alive until its final reply.
        self._started: dict[int, float] = {}
        self.end_input = session.end_input

    def __enter__(self) -> Self:
        self._instance.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        for started in self._started.values():
            self._instance.counters.failed.add(time.monotonic() - started)
        self._instance.__exit__()

    async def send(self, request: InferRequest) -> None:
        if request.model_name != self._name or request.model_version not in ("", "0", self._instance.version):
            raise InvalidRequest(
                f"Invalid model name or version - Expected: {self._name!r} version {self._instance.version}, as the "
                f"stream began; Actual: {brief(request.model_name)} version {brief(request.model_version)}"
            )
        check_wanted(request.outputs, self._instance.servable)
        self._started[id(request)] = time.monotonic()
        try:
            await self._session.send(request)
        except Exception:
            self._instance.counters.failed.add(time.monotonic() - self._started.pop(id(request)))
            raise

    async def responses(self) -> AsyncGenerator[InferResponse, None]:
        async for reply in self._session.replies():
            if reply.is_final:
                self._instance.counters.succeeded.add(time.monotonic() - self._started.pop(id(reply.request)))
            if response := _as_response(reply, self._instance):
                yield response


def _as_response(reply: Reply, instance: Instance) -> InferResponse | None:
    request = reply.request
    outputs = select(reply.outputs, request.outputs, instance.servable, is_whole=False)
    # OVMS's clients take every reply for an output, so one that only marks the end has to be asked for.
    if not outputs and not (reply.is_final and request.parameters.get(WANTS_EMPTY_FINAL_RESPONSE)):
        return None
    parameters: dict[str, int] = {FINAL_RESPONSE: reply.is_final}
    if reply.timestamp is not None:
        parameters[TIMESTAMP] = reply.timestamp
    return InferResponse(request.model_name, instance.version, request.id, outputs, parameters)
