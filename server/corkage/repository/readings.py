"""What this process has counted, and which names and versions the metrics show."""

from corkage.repository.registry import Catalog
from corkage.runtime.byte_budget import IN_FLIGHT
from corkage.telemetry.counters import REFUSALS, Kind, Readings
from corkage.telemetry.metrics import Subject, process_figures

# A retired version's last requests have to be seen by a scrape, but its series need not stay for good.
_RETIRED_VERSIONS_SHOWN = 4


def take_readings(catalog: Catalog, name: str | None) -> Readings:
    """Of one name, of every name if it is empty, or with None of the process too."""
    readings = Readings()
    for each in [name] if name else catalog.listings:
        for version, counters in catalog.listings[each].counters.items() if each in catalog.listings else ():
            readings.models[each, version] = counters.copy()
    if name is None:
        readings.refusals.update(REFUSALS)
        readings.process = process_figures() | {"corkage_bytes_in_flight": IN_FLIGHT.held}
    return readings


def metric_subjects(catalog: Catalog) -> list[Subject]:
    subjects = []
    for name, listing in sorted(catalog.listings.items()):
        retired = [version for version in listing.kinds if version not in listing.instances]
        # A graph's versions share their series, so leaving one out would make a counter fall.
        graphs = [version for version in retired if listing.kinds[version] is Kind.GRAPH]
        shown = sorted({*listing.instances, *retired[-_RETIRED_VERSIONS_SHOWN:], *graphs})
        is_ready = bool(listing.default and not listing.default.servable.fault)
        subjects.append(Subject(name, {v: listing.kinds[v] for v in shown}, is_ready if listing.wanted else None))
    return subjects
