"""The records as OVMS's status route, KServe's repository index, statistics and metrics show them."""

from collections.abc import Iterable
from typing import Any

from corkage.repository.records import ModelRecord, Records, State, Status, find_version
from corkage.telemetry.counters import MetricsSnapshot, ServableKind
from corkage.telemetry.metrics import ModelSeries
from corkage.telemetry.statistics import as_statistics

# A retired version's last requests have to be seen by a scrape, but its series need not stay for good.
_RETIRED_VERSIONS_SHOWN = 4


def config_status(records: Records) -> dict[str, Any]:
    return {name: model_status(record) for name, record in sorted(records.items())}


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


def repository_index(records: Records, loadable: Iterable[str], *, only_ready: bool) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for name in sorted({*records, *loadable}):
        record = records.get(name, ModelRecord())
        rows += [{"name": name, "version": str(v), **_index_state(s)} for v, s in sorted(record.statuses.items())]
        if not record.statuses:
            rows.append(
                {"name": name} | ({"state": "UNAVAILABLE", "reason": str(record.error)} if record.error else {})
            )
    return [row for row in rows if not only_ready or row.get("state") == "READY"]


def statistics(records: Records, snapshot: MetricsSnapshot, name: str, version: str) -> dict[str, Any]:
    """The statistics of one version, of all that a model serves, or with no name of every model."""
    named = find_version(records, name, version) if name else None
    rows = [
        {"name": each, "version": str(number), **as_statistics(snapshot.models[each, number])}
        for each in ([name] if name else sorted(records))
        for number, loaded in sorted(records[each].versions.items())
        if not version or loaded is named
    ]
    return {"model_stats": rows}


def model_series(records: Records) -> list[ModelSeries]:
    series = []
    for name, record in sorted(records.items()):
        retired = [version for version in record.kinds if version not in record.versions]
        # The versions of a graph or a task share series, so leaving one out would make a counter fall.
        graphs = [version for version in retired if record.kinds[version] in (ServableKind.GRAPH, ServableKind.TASK)]
        kinds = {v: record.kinds[v] for v in sorted({*record.versions, *retired[-_RETIRED_VERSIONS_SHOWN:], *graphs})}
        is_ready = bool(record.default and not record.default.error) if record.is_desired else None
        series.append(ModelSeries(name, kinds, is_ready, record.load_failures))
    return series


def _index_state(status: Status) -> dict[str, str]:
    if status.state is State.END:
        return {"state": "UNAVAILABLE", "reason": "unloaded"}
    state = "READY" if status.state is State.AVAILABLE else "UNAVAILABLE" if status.failure else status.state.value
    return {"state": state, "reason": status.message}
