"""The records as OVMS's status route, KServe's repository index, the runtime, statistics and metrics show them."""

from collections.abc import Iterable
from typing import Any

from corkage.servables import descriptions
from corkage.servables.descriptions import ServableInfo
from corkage.serving.records import LoadedVersion, ModelRecord, Records, State, Status
from corkage.serving.resolution import resolve
from corkage.telemetry.counters import MetricsSnapshot, ServableKind
from corkage.telemetry.metrics import ModelSeries
from corkage.telemetry.shadow_tally import ShadowTally
from corkage.telemetry.statistics import as_statistics

# A retired version's last requests have to be seen by a scrape, but its series need not stay for good.
_RETIRED_VERSIONS_SHOWN = 4


def config_status(records: Records) -> dict[str, Any]:
    return {name: model_status(record) for name, record in sorted(_listed(records).items())}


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
    for name in sorted({*(listed := _listed(records)), *loadable}):
        record = listed.get(name, ModelRecord())
        rows += [{"name": name, "version": str(v), **_index_state(s)} for v, s in sorted(record.statuses.items())]
        if not record.statuses:
            rows.append(
                {"name": name} | ({"state": "UNAVAILABLE", "reason": str(record.error)} if record.error else {})
            )
    return [row for row in rows if not only_ready or row.get("state") == "READY"]


def statistics(records: Records, snapshot: MetricsSnapshot, name: str, version: str) -> dict[str, Any]:
    """The statistics of one version, of all that a model serves, or with no name of every model."""
    named = resolve(records, name, version) if name else None
    rows = [
        {"name": each, "version": str(number), **as_statistics(snapshot.models[each, number])}
        for each in ([name] if name else sorted(records))
        for number in records[each].offered
        if not version or number == named
    ]
    return {"model_stats": rows}


def runtime(record: ModelRecord, loaded: LoadedVersion | None, info: ServableInfo | None) -> dict[str, Any]:
    """Next to nothing is known of a version that has never been loaded."""
    if not (loaded and info):
        return {"loaded": False, "warnings": []}
    tally = record.spot_tallies.get(loaded.version)
    checks = {
        "verification": loaded.verification and loaded.verification._asdict(),
        "spot_checks": tally and tally.describe(),
        "accuracy": loaded.accuracy,
    }
    described = {**descriptions.runtime(info), "loaded": loaded.is_resident, "warnings": loaded.warnings}
    return described | {key: value for key, value in checks.items() if value}


def routing(name: str, record: ModelRecord, snapshot: MetricsSnapshot) -> dict[str, Any]:
    """The routes in force, and what the shadow has shown. Each key is left out where it does not apply."""
    routes = record.routes
    described: dict[str, Any] = {}
    if routes.labels:
        described["version_labels"] = dict(routes.labels)
    if routes.weights:
        described["routed_shares"] = {str(version): routes.share_of(version) for version in sorted(routes.weights)}
    if routes.shadow:
        tally = snapshot.models[name, routes.shadow].shadow or ShadowTally(0)
        described["shadow"] = {"version": str(routes.shadow), **tally.describe()}
    return described


def model_series(records: Records) -> list[ModelSeries]:
    series = []
    for name, record in sorted(records.items()):
        retired = [version for version in record.kinds if version not in record.versions]
        # The versions of a graph or a task share series, so leaving one out would make a counter fall.
        graphs = [version for version in retired if record.kinds[version] in (ServableKind.GRAPH, ServableKind.TASK)]
        kinds = {v: record.kinds[v] for v in sorted({*record.versions, *retired[-_RETIRED_VERSIONS_SHOWN:], *graphs})}
        is_ready, routes = record.is_ready if record.is_desired else None, record.routes
        shares = {version: routes.share_of(version) for version in routes.weights}
        state = is_ready, bool(record.resident), record.may_sleep, record.events
        spot_checks = {version: tally.counts for version, tally in record.spot_tallies.items() if version in kinds}
        series.append(ModelSeries(name, kinds, *state, shares, routes.shadow, spot_checks))
    return series


def _listed(records: Records) -> Records:
    return {name: record for name, record in records.items() if not record.has_left_no_trace}


def _index_state(status: Status) -> dict[str, str]:
    if status.state is State.END:
        return {"state": "UNAVAILABLE", "reason": "unloaded"}
    state = "READY" if status.state is State.AVAILABLE else "UNAVAILABLE" if status.failure else status.state.value
    return {"state": state, "reason": status.message}
