"""Counts in the form of Triton's statistics extension, whose readers expect every field."""

from typing import Any

from corkage.telemetry.counters import Counts, Histogram


def as_statistics(counts: Counts) -> dict[str, Any]:
    batches = sorted(counts.batches.items())
    timings = {"success": Histogram.total(counts.succeeded.values()), "fail": Histogram.total(counts.failed.values())}
    timings |= {"queue": counts.queued, "cache_hit": Histogram(), "cache_miss": Histogram()}
    return {
        "last_inference": round(counts.last_run_at * 1000),
        "inference_count": sum(rows * timing.count for rows, timing in batches),
        "execution_count": sum(timing.count for _, timing in batches),
        "inference_stats": {name: _duration(timing) for name, timing in timings.items()} | _stages(counts.computed),
        "batch_stats": [{"batch_size": rows, **_stages(timing)} for rows, timing in batches],
        # Triton has no such field.
        "node_stats": [
            {"name": name, "queue": _duration(node.queued), "compute_infer": _duration(node.ran)}
            for name, node in counts.nodes.items()
        ],
    }


def _duration(timing: Histogram) -> dict[str, int]:
    return {"count": timing.count, "ns": round(timing.seconds * 1e9)}


def _stages(computed: Histogram) -> dict[str, Any]:
    """Triton's three compute stages. Corkage does not time the copies separately, so those report zero."""
    untimed = {"count": computed.count, "ns": 0}
    return {"compute_input": untimed, "compute_infer": _duration(computed), "compute_output": untimed}
