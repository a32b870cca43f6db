"""What `corkage status MODEL` shows: each version's traffic, times, checks and slowest steps, and the shadow."""

from typing import Any

from corkage.cli.tables import figure, print_table

_MOST_OPERATIONS = 10


def show_model(report: dict[str, Any]) -> None:
    rows = [
        [
            each["version"],
            each["state"] + ", not loaded" * (each.get("loaded") is False),
            each["labels"],
            f"{100 * each['share']:.3g}%",
            *(each.get(key, "") for key in ("answered", "failed")),
            *(figure(each.get(key), ".3f") for key in ("mean_ms", "queue_ms", "run_ms")),
            each["reason"],
        ]
        for each in report["versions"]
    ]
    headers = ("Version", "State", "Labels", "Share", "Answered", "Failed", "Mean ms", "Queue ms", "Run ms", "Reason")
    print_table(report["name"], rows, headers)
    if shadow := report["shadow"]:
        _show_shadow(shadow)
    for each in report["versions"]:
        _show_checks(each)
        if nodes := each.get("nodes"):
            rows = [
                [n["name"], n["runs"], n["calls"], figure(n["queue_ms"], ".3f"), figure(n["run_ms"], ".3f")]
                for n in nodes
            ]
            title = f"Nodes of version {each['version']}, the slowest first"
            print_table(title, rows, ("Node", "Runs", "Calls", "Queue ms", "Run ms"))
        if operations := each.get("operations"):
            keys = ("model", "name", "type", "kernel")
            rows = [[*map(step.get, keys), f"{step['microseconds']:.0f}"] for step in operations[:_MOST_OPERATIONS]]
            title = f"The slowest {len(rows)} of {len(operations)} operations of version {each['version']}"
            print_table(title, rows, ("Model", "Operation", "Type", "Kernel", "Microseconds"))


def _show_checks(version: dict[str, Any]) -> None:
    rows = [("Precision", accuracy["summary"])] if (accuracy := version.get("accuracy")) else []
    if tally := version.get("spot_checks"):
        counts = ", ".join(f"{tally[key]:.0f} {key}" for key in ("same", "unsteady", "different", "skipped"))
        rows += [("Live answers", counts), ("Largest difference", figure(tally["largest_difference"], ".2g"))]
        keys = ("exactness", "last_finding", "last_skipped_because")
        rows += [(key.replace("_", " ").capitalize(), tally[key]) for key in keys]
    if rows:
        print_table(f"Checks of version {version['version']}", [row for row in rows if row[1]])


def _show_shadow(shadow: dict[str, Any]) -> None:
    copies = ", ".join(f"{shadow[key]:.0f} {key}" for key in ("same", "different", "failed", "dropped"))
    rows = [("Copies", copies)]
    if shadow["compared"]:
        rows.append(("Largest difference", f"{shadow['largest_difference']:.3g}"))
        rows.append(("Median run", f"{shadow['shadow_ms']:.3f} ms, and {shadow['served_ms']:.3f} ms as served"))
    if shadow["same_top_class"] is not None:
        rows.append(("Same top class", f"{shadow['same_top_class']:.2%}"))
    rows += [(key.replace("_", " ").capitalize(), shadow[key]) for key in ("last_difference", "last_failure")]
    print_table(f"The shadow, version {shadow['version']}", [row for row in rows if row[1]])
