"""Asks a running server for the state of all its models, or for one model's traffic and times."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from corkage.errors import CorkageError, short_repr, suggestion
from corkage_client import Client, Error, ModelStatus


def server_report(client: Client) -> dict[str, Any]:
    server, is_ready = client.server_metadata(), client.is_ready()
    rows = [asdict(status) | _placement(client, status) for status in client.status()]
    return {"server": server, "ready": is_ready, "models": rows}


def _placement(client: Client, status: ModelStatus) -> dict[str, Any]:
    runtime = _runtime(client, status.name, status.version) if status.state == "READY" else {}
    devices = runtime.get("execution_devices", [])
    return {"backend": runtime.get("backend", ""), "devices": devices} | {
        key: runtime.get(key) for key in ("loaded", "spot_checks")
    }


def model_report(client: Client, name: str) -> dict[str, Any]:
    statuses = client.status()
    if not (own := [status for status in statuses if status.name == name]):
        names = {status.name for status in statuses}
        raise CorkageError(f"the server has no model {short_repr(name)}{suggestion(name, names)}")
    runtime = _runtime(client, name, None)
    shares, labels = runtime.get("routed_shares", {runtime.get("version"): 1.0}), runtime.get("version_labels", {})
    versions = [
        {
            "version": status.version,
            "state": status.state,
            "reason": status.reason,
            "labels": [label for label, number in labels.items() if f"{number:.0f}" == status.version],
            "share": shares.get(status.version, 0.0),
            **(_measured(client, status) if status.state == "READY" else {}),
        }
        for status in own
    ]
    return {"name": name, "versions": versions, "shadow": runtime.get("shadow")}


def _measured(client: Client, status: ModelStatus) -> dict[str, Any]:
    statistics = client.statistics(status.name, version=status.version)[0]
    runtime, timings = _runtime(client, status.name, status.version), statistics["inference_stats"]
    called = {node["name"]: node for node in runtime.get("nodes", ())}
    nodes = [
        {
            "name": node["name"],
            "runs": (described := called.get(node["name"], {})).get("model") or described.get("handler", ""),
            "calls": _count(node["compute_infer"]),
            "queue_ms": _mean_ms(node["queue"]),
            "run_ms": _mean_ms(node["compute_infer"]),
        }
        for node in statistics.get("node_stats", ())
    ]
    used = {(node["model"], node.get("version")) for node in called.values() if node.get("model")}
    runtimes = [runtime, *(_runtime(client, *model) for model in used)]
    operations = [{"model": each["name"], **step} for each in runtimes for step in each.get("operations", ())]
    return {
        **{key: runtime.get(key) for key in ("loaded", "spot_checks", "accuracy")},
        "answered": _count(timings["success"]),
        "failed": _count(timings["fail"]),
        "mean_ms": _mean_ms(timings["success"]),
        "queue_ms": _mean_ms(timings["queue"]),
        "run_ms": _mean_ms(timings["compute_infer"]),
        # A node that runs for each of many branches costs more than its mean shows.
        "nodes": sorted(nodes, key=lambda node: -node["calls"] * ((node["queue_ms"] or 0) + (node["run_ms"] or 0))),
        "operations": sorted(operations, key=lambda step: -step["microseconds"]),
    }


def _runtime(client: Client, name: str, version: str | None) -> dict[str, Any]:
    """It is empty if the model has just been unloaded, or if the server is not Corkage."""
    with suppress(Error):
        return client.runtime(name, version=version or None)
    return {}


def _count(duration: dict[str, Any]) -> int:
    return int(duration.get("count", 0))


def _mean_ms(duration: dict[str, Any]) -> float | None:
    return int(duration.get("ns", 0)) / 1e6 / count if (count := _count(duration)) else None
