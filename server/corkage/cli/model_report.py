"""What `corkage status MODEL` shows: each version's traffic and times, its slowest steps, and the shadow."""

from contextlib import suppress
from typing import Any

from corkage.cli.tables import print_table
from corkage.errors import CorkageError, short_repr, suggestion
from corkage_client import Client, Error, ModelStatus

_MOST_OPERATIONS = 10


def model_report(client: Client, name: str) -> dict[str, Any]:
    statuses = client.status()
    if not (own := [status for status in statuses if status.name == name]):
        names = {status.name for status in statuses}
        raise CorkageError(f"the server has no model {short_repr(name)}{suggestion(name, names)}")
    runtime, default = {}, None
    with suppress(Error):
        default = (runtime := client.runtime(name))["version"]
    shares, labels = runtime.get("routed_shares", {default: 1.0}), runtime.get("version_labels", {})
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
        "loaded": runtime.get("loaded"),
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


def show_model(report: dict[str, Any]) -> None:
    rows = [
        [
            each["version"],
            each["state"] + ", not loaded" * (each.get("loaded") is False),
            each["labels"],
            f"{100 * each['share']:.3g}%",
            *(each.get(key, "") for key in ("answered", "failed")),
            *(_milliseconds(each.get(key)) for key in ("mean_ms", "queue_ms", "run_ms")),
            each["reason"],
        ]
        for each in report["versions"]
    ]
    headers = ("Version", "State", "Labels", "Share", "Answered", "Failed", "Mean ms", "Queue ms", "Run ms", "Reason")
    print_table(report["name"], rows, headers)
    if shadow := report["shadow"]:
        _show_shadow(shadow)
    for each in report["versions"]:
        if nodes := each.get("nodes"):
            rows = [
                [n["name"], n["runs"], n["calls"], *map(_milliseconds, (n["queue_ms"], n["run_ms"]))] for n in nodes
            ]
            title = f"Nodes of version {each['version']}, the slowest first"
            print_table(title, rows, ("Node", "Runs", "Calls", "Queue ms", "Run ms"))
        if operations := each.get("operations"):
            keys = ("model", "name", "type", "kernel")
            rows = [[*map(step.get, keys), f"{step['microseconds']:.0f}"] for step in operations[:_MOST_OPERATIONS]]
            title = f"The slowest {len(rows)} of {len(operations)} operations of version {each['version']}"
            print_table(title, rows, ("Model", "Operation", "Type", "Kernel", "Microseconds"))


def _show_shadow(shadow: dict[str, Any]) -> None:
    copies = ", ".join(f"{shadow[key]:.0f} {key}" for key in ("same", "different", "failed", "dropped"))
    rows = [("Copies", copies)]
    if shadow["compared"]:
        rows.append(("Largest difference", f"{shadow['largest_difference']:.3g}"))
        rows.append(("Median time", f"{shadow['shadow_ms']:.3f} ms, and {shadow['served_ms']:.3f} ms as served"))
    if shadow["same_top_class"] is not None:
        rows.append(("Same top class", f"{shadow['same_top_class']:.2%}"))
    rows += [(key.replace("_", " ").capitalize(), shadow[key]) for key in ("last_difference", "last_failure")]
    print_table(f"The shadow, version {shadow['version']}", [row for row in rows if row[1]])


def _milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
