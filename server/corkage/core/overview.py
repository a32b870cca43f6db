"""The whole server in one document, for the console: each model's state, its problems and its counts."""

import time
from collections.abc import Sequence
from typing import Any

from corkage.errors import without_surrogates
from corkage.lifecycle.repository import RepositoryState
from corkage.serving.records import LoadedVersion, ModelRecord, Records, State
from corkage.telemetry.counters import Counts, Histogram, MetricsSnapshot, ServableKind


def overview(records: Records, state: RepositoryState, snapshot: MetricsSnapshot) -> dict[str, Any]:
    """A model that nothing lists any more is left out once it serves no version."""
    counts: dict[str, list[Counts]] = {name: [] for name in state.known_names}
    counts |= {name: [] for name, record in records.items() if record.is_desired or record.offered}
    # Retired versions count too, so that a model's totals never fall.
    for (name, _), own in snapshot.models.items():
        if name in counts:
            counts[name].append(own)
    return {
        "run_id": state.run_id,
        # All processes of a machine share this clock, so any worker may answer.
        "seconds": time.monotonic(),
        "read_error": state.read_error and without_surrogates(state.read_error),
        "models": [_model(name, records.get(name, ModelRecord()), own) for name, own in sorted(counts.items())],
    }


def _model(name: str, record: ModelRecord, counts: Sequence[Counts]) -> dict[str, Any]:
    failures = [str(record.error)] if record.error else []
    failures += [f"Version {version}: {each.failure}" for version, each in record.statuses.items() if each.failure]
    failures += [f"Version {version}: {each.error}" for version, each in record.versions.items() if each.error]
    warnings = [f"Version {version}: {text}" for version, each in record.versions.items() for text in each.warnings]
    current = [number for number, status in record.statuses.items() if status.state is not State.END]
    return {
        "name": name,
        "state": _state(record, has_failed=bool(failures)),
        "is_asleep": record.is_asleep,
        "failures": list(dict.fromkeys(failures)),
        "warnings": [*map(without_surrogates, record.warnings), *warnings],
        "default_version": record.routes.default,
        "has_weights": bool(record.routes.weights),
        "versions": [_version(number, record) for number in sorted(current)],
        "counts": _totals(counts),
    }


def _state(record: ModelRecord, *, has_failed: bool) -> str:
    """A model with a warning still answers, but a load has failed or a version's answers are in doubt."""
    if not record.is_ready:
        return "failed" if has_failed else "loading" if record.is_desired else "unloaded"
    if has_failed or any(status.warning for status in record.statuses.values()):
        return "warning"
    return "asleep" if record.is_asleep else "ready"


def _version(number: int, record: ModelRecord) -> dict[str, Any]:
    status, routes, loaded = record.statuses[number], record.routes, record.versions.get(number)
    is_offered = status.state is State.AVAILABLE
    return {
        "number": number,
        "state": "failed" if status.failure and not is_offered else status.state.value.lower(),
        "labels": sorted(label for label, version in routes.labels.items() if version == number),
        "share": routes.share_of(number),
        "is_shadow": number == routes.shadow,
        "is_streaming": bool(loaded and loaded.info.is_streaming),
        "has_known_ports": bool(loaded and not loaded.undescribed_models),
        "verification": without_surrogates(str(loaded.verification)) if loaded and loaded.verification else None,
        "not_verified_because": loaded and _not_verified_because(loaded),
    }


def _not_verified_because(loaded: LoadedVersion) -> str | None:
    """Python code and graphs are not counted as unverified, since no engine's work is in question there."""
    if not (verification := loaded.verification):
        return "a generative model has no reference" if loaded.info.kind is ServableKind.TASK else None
    return None if verification.status == "agrees" else without_surrogates(verification.reason or "")


def _totals(counts: Sequence[Counts]) -> dict[str, float]:
    succeeded = Histogram.total(timing for each in counts for timing in each.succeeded.values())
    # A graph has no queue of its own, so its requests wait at its nodes.
    waits = ([node.queued for node in each.nodes.values()] or [each.queued] for each in counts)
    queued = Histogram.total(timing for own in waits for timing in own)
    return {
        "succeeded": succeeded.count,
        "succeeded_seconds": succeeded.seconds,
        "failed": sum(timing.count for each in counts for timing in each.failed.values()),
        "queued": queued.count,
        "queued_seconds": queued.seconds,
        "in_progress": sum(each.gauges["in_progress"] for each in counts),
        "waiting": sum(each.gauges["waiting"] for each in counts),
    }
