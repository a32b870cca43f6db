"""What this process has counted, and which names and versions the metrics show."""

from corkage.repository.registry import ModelRegistry
from corkage.runtime.byte_budget import IN_FLIGHT
from corkage.telemetry.counters import REFUSALS, MetricsSnapshot, ServableKind
from corkage.telemetry.metrics import ModelSeries, process_figures

# A retired version's last requests have to be seen by a scrape, but its series need not stay for good.
_RETIRED_VERSIONS_SHOWN = 4


def take_snapshot(registry: ModelRegistry, name: str | None) -> MetricsSnapshot:
    """Of one name, of every name if it is empty, or with None of the process too."""
    snapshot = MetricsSnapshot()
    for each in [name] if name else registry.records:
        for version, counters in registry.records[each].counters.items() if each in registry.records else ():
            snapshot.models[each, version] = counters.copy()
    if name is None:
        snapshot.refusals.update(REFUSALS)
        snapshot.process = process_figures() | {"corkage_bytes_in_flight": IN_FLIGHT.held}
    return snapshot


def model_series(registry: ModelRegistry) -> list[ModelSeries]:
    subjects = []
    for name, record in sorted(registry.records.items()):
        retired = [version for version in record.kinds if version not in record.instances]
        # A graph's versions share their series, so leaving one out would make a counter fall.
        graphs = [version for version in retired if record.kinds[version] is ServableKind.GRAPH]
        shown = sorted({*record.instances, *retired[-_RETIRED_VERSIONS_SHOWN:], *graphs})
        is_ready = bool(record.default and not record.default.servable.error)
        subjects.append(ModelSeries(name, {v: record.kinds[v] for v in shown}, is_ready if record.wanted else None))
    return subjects
