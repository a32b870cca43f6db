"""The catalog as OVMS's status route and KServe's repository index show it."""

from collections.abc import Iterable
from typing import Any

from corkage.repository.registry import Catalog, Listing, State, Status
from corkage.telemetry.counters import Readings
from corkage.telemetry.statistics import as_statistics


def config_status(catalog: Catalog) -> dict[str, Any]:
    return {name: model_status(listing) for name, listing in sorted(catalog.listings.items())}


def model_status(listing: Listing) -> dict[str, Any]:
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
        for version, status in sorted(listing.statuses.items())
    ]
    return {"model_version_status": versions} | ({"error": str(listing.fault)} if listing.fault else {})


def repository_index(catalog: Catalog, loadable: Iterable[str], *, only_ready: bool) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for name in sorted({*catalog.listings, *loadable}):
        listing = catalog.listings.get(name, Listing())
        rows += [{"name": name, "version": str(v), **_index_state(s)} for v, s in sorted(listing.statuses.items())]
        if not listing.statuses:
            rows.append(
                {"name": name} | ({"state": "UNAVAILABLE", "reason": str(listing.fault)} if listing.fault else {})
            )
    return [row for row in rows if not only_ready or row.get("state") == "READY"]


def statistics(catalog: Catalog, readings: Readings, name: str, version: str) -> dict[str, Any]:
    """Of one version, of every version that a model serves, or with no name of every model."""
    named = catalog.lease(name, version) if name else None
    rows = [
        {"name": each, "version": instance.version, **as_statistics(readings.models[each, number])}
        for each in ([name] if name else sorted(catalog.listings))
        for number, instance in sorted(catalog.listings[each].instances.items())
        if not version or instance is named
    ]
    return {"model_stats": rows}


def _index_state(status: Status) -> dict[str, str]:
    if status.state is State.END:
        return {"state": "UNAVAILABLE", "reason": "unloaded"}
    state = "READY" if status.state is State.AVAILABLE else "UNAVAILABLE" if status.failure else status.state.value
    return {"state": state, "reason": status.message}
