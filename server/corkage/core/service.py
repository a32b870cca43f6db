"""The core that every protocol calls. It knows no transport: plain values go in, and come out or raise."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from corkage import __version__
from corkage.config.server_settings import ServerSettings
from corkage.core import reports
from corkage.core.admin import Admin
from corkage.core.disclosure import Disclosure
from corkage.core.inference import Call
from corkage.core.overview import overview
from corkage.engines.inventory import describe_devices
from corkage.errors import InvalidRequest, NotKnown, NotLoaded, short_repr
from corkage.runtime.byte_budget import UNCOUNTED, ByteReservation
from corkage.runtime.threads import run_blocking
from corkage.servables import descriptions
from corkage.servables.descriptions import ServableInfo
from corkage.serving.records import LoadedVersion
from corkage.serving.registry import Choices, ModelRegistry
from corkage.serving.resolution import named_number, resolve
from corkage.telemetry.calls import note_model
from corkage.telemetry.counters import NO_VERSION, CallLabels, MetricsSnapshot
from corkage.telemetry.metric_names import DEFAULT_METRICS
from corkage.telemetry.metrics import render_metrics
from corkage.tensors.shared_memory import SharedMemoryRegistry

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
    """What one serving process answers from its registry. `admin` takes what concerns the whole server."""

    admin: Admin
    # This is set if only the OpenAI-style routes have a key, which the others must then not get around.
    tasks_are_guarded = False
    # Until ports open, only the owner's own command can call.
    disclosure = Disclosure(is_open=False)

    def __init__(self, settings: ServerSettings, registry: ModelRegistry, regions: SharedMemoryRegistry) -> None:
        self.settings, self.registry, self.regions = settings, registry, regions
        # These are set in turn, even if the server stops before it has become ready.
        self.started, self.stopping, self.closing = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started.is_set() and not self.stopping.is_set()

    def call(self, labels: CallLabels, memory: ByteReservation, choices: Choices | None = None) -> Call:
        choices = {} if choices is None else choices
        return Call(self.registry, self.regions, labels, memory, self.tasks_are_guarded, choices)

    def call_from_handler(self, labels: CallLabels) -> Call:
        """The operator's own code needs no key, and the request that it works on has been charged already."""
        return Call(self.registry, self.regions, labels, UNCOUNTED, tasks_are_guarded=False, choices={})

    def _resolve(self, name: str, version: str) -> int:
        note_model(name, number := resolve(self.registry.records, name, version))
        return number

    async def _describe(self, name: str, version: str, for_handler: bool = False) -> LoadedVersion:
        loaded = await self.registry.describe(name, version, for_handler)
        note_model(name, loaded.version)
        return loaded

    async def _as_it_is_now(self, loaded: LoadedVersion) -> ServableInfo:
        """Asks the engine again, if the version is in memory. That does not count as a use of the model."""
        if not (replica := self.registry.replica_of(loaded)):
            return loaded.info
        try:
            return loaded.info._replace(description=await run_blocking(replica.lease().servable.describe))
        finally:
            replica.release(was_used=False)

    def server_metadata(self) -> dict[str, Any]:
        extensions = EXTENSIONS + ["system_shared_memory"] * self.settings.allow_shared_memory
        return {"name": "corkage", "version": __version__, "extensions": extensions}

    def require_model_ready(self, name: str, version: str, labels: CallLabels) -> None:
        with self._counted_by_name(name, labels):
            self._resolve(name, version)

    def version_statuses(self, name: str, version: str, labels: CallLabels) -> list[dict[str, Any]]:
        """The status of one version, or of all that the model has had."""
        with self._counted_by_name(name, labels):
            if (record := self.registry.records.get(name)) and record.has_left_no_trace:
                record = None
            number = named_number(record, name, version) if record else 0
            versions = reports.model_status(record)["model_version_status"] if record else []
            chosen = [each for each in versions if number in (0, int(each["version"]))]
            if not chosen and (number or not record):
                # No version matches, so this raises an error that says why.
                self._resolve(name, version)
            return self.disclosure.document(chosen)

    def config_status(self) -> dict[str, Any]:
        statuses = reports.config_status(self.registry.records)
        return {name: self.disclosure.document(status) for name, status in statuses.items()}

    @contextmanager
    def _counted_by_name(self, name: str, labels: CallLabels) -> Iterator[None]:
        outcome = "fail"
        try:
            yield
            outcome = "success"
        finally:
            if name in self.registry.records:
                self.registry.counters[name, NO_VERSION].events[outcome, labels] += 1

    def is_model_ready(self, name: str, version: str, labels: CallLabels) -> bool:
        """Raises NotFound for a model or version that was never known."""
        try:
            self.require_model_ready(name, version, labels)
        except NotLoaded:
            return False
        except NotKnown:
            record = self.registry.records.get(name)
            if record and version and named_number(record, name, version) in record.statuses:
                return False
            raise
        return True

    async def model_metadata(
        self, name: str, version: str, labels: CallLabels, *, for_handler: bool = False
    ) -> tuple[int, dict[str, Any]]:
        """The version that answers, and its metadata."""
        loaded = await self._describe(name, version, for_handler)
        self.registry.counters[name, loaded.version].events["success", labels] += 1
        versions = list(map(str, self.registry.records[name].offered))
        return loaded.version, {"name": name, "versions": versions, **descriptions.metadata(loaded.info)}

    async def model_config(self, name: str, version: str) -> dict[str, Any]:
        loaded = await self._describe(name, version)
        return descriptions.triton_config(await self._as_it_is_now(loaded), loaded.settings)

    async def model_runtime(self, name: str, version: str) -> dict[str, Any]:
        """Dashboards poll this, so it never loads a model."""
        number, record = self._resolve(name, version), self.registry.records[name]
        loaded = record.versions.get(number)
        info = await self._as_it_is_now(loaded) if loaded else None
        snapshot = await self.admin.snapshot(name) if record.routes.shadow else MetricsSnapshot()
        described = reports.runtime(record, loaded, info) | reports.routing(name, record, snapshot)
        if (shadow := described.get("shadow")) and shadow["last_failure"]:
            # A shadow logs only its first failure.
            shadow["last_failure"] = self.disclosure.unlogged(shadow["last_failure"])
        return self.disclosure.document({"name": name, "version": str(number), **described})

    async def devices(self) -> dict[str, Any]:
        return self.disclosure.document(await run_blocking(describe_devices))

    async def statistics(self, name: str = "", version: str = "") -> dict[str, Any]:
        return reports.statistics(self.registry.records, await self.admin.snapshot(name), name, version)

    async def overview(self) -> dict[str, Any]:
        state, snapshot = await self.admin.repository_state(), await self.admin.snapshot("")
        phase = "ready" if self.ready else "stopping" if self.stopping.is_set() else "starting"
        described = overview(self.registry.records, state, snapshot)
        return self.disclosure.document({"version": __version__, "phase": phase, **described})

    async def metrics(self) -> str:
        if not self.settings.metrics_enable:
            raise InvalidRequest("Metrics are off; start the server with --metrics_enable")
        snapshot, chosen = await self.admin.snapshot(None), self.settings.metrics_list or DEFAULT_METRICS
        return await asyncio.to_thread(render_metrics, snapshot, reports.model_series(self.registry.records), chosen)

    async def repository_index(self, *, only_ready: bool) -> list[dict[str, str]]:
        rows = reports.repository_index(self.registry.records, await self.admin.loadable_names(), only_ready=only_ready)
        return self.disclosure.document(rows)

    async def set_loaded(self, name: str, parameters: Collection[str], *, loaded: bool) -> None:
        for key in set(parameters) - {"unload_dependents"}:
            raise InvalidRequest(
                f"Invalid parameter {short_repr(key)} - a model's config and files cannot be sent with the call; "
                "put them in the config file or the repository"
            )
        await self.admin.set_loaded(name, loaded)
