"""The catalog as OVMS's status route and KServe's repository index show it."""

from collections.abc import Iterable
from typing import Any

from corkage.repository.registry import ModelRecord, ModelRegistry, State, Status
from corkage.telemetry.counters import MetricsSnapshot
from corkage.telemetry.statistics import as_statistics


def config_status(registry: ModelRegistry) -> dict[str, Any]:
    return {name: model_status(record) for name, record in sorted(registry.records.items())}


def model_status(record: ModelRecord) -> dict[str, Any]:
    versions = [
        {
            "version": str(version),
            "state": status.state.value,
            "status": {
                # Clients read the code as "can it be called", which a failed replacement does not change.
                "error_code": "UNKNOWN" if status.failure and status.state is State.LOADING else "OK",
                "error_message": status.message or "OK",
            },
        }
        for version, status in sorted(record.statuses.items())
    ]
    return {"model_version_status": versions} | ({"error": str(record.error)} if record.error else {})


def repository_index(registry: ModelRegistry, loadable: Iterable[str], *, only_ready: bool) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for name in sorted({*registry.records, *loadable}):
        record = registry.records.get(name, ModelRecord())
        rows += [{"name": name, "version": str(v), **_index_state(s)} for v, s in sorted(record.statuses.items())]
        if not record.statuses:
            rows.append(
                {"name": name} | ({"state": "UNAVAILABLE", "reason": str(record.error)} if record.error else {})
            )
    return [row for row in rows if not only_ready or row.get("state") == "READY"]


def statistics(registry: ModelRegistry, snapshot: MetricsSnapshot, name: str, version: str) -> dict[str, Any]:
    """Of one version, of every version that a model serves, or with no name of every model."""
    named = registry.lease(name, version) if name else None
    rows = [
        {"name": each, "version": instance.version, **as_statistics(snapshot.models[each, number])}
        for each in ([name] if name else sorted(registry.records))
        for number, instance in sorted(registry.records[each].instances.items())
        if not version or instance is named
    ]
    return {"model_stats": rows}


def _index_state(status: Status) -> dict[str, str]:
    if status.state is State.END:
        return {"state": "UNAVAILABLE", "reason": "unloaded"}
    state = "READY" if status.state is State.AVAILABLE else "UNAVAILABLE" if status.failure else status.state.value
    return {"state": state, "reason": status.message}
