"""The one store of counts behind metrics and statistics. Each part can be copied, and added to another process's."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Protocol, Self
from weakref import WeakSet

from corkage.telemetry.shadow_tally import ShadowTally

# These are OVMS's buckets, on which its users' dashboards and alerts depend.
BUCKETS_MICROSECONDS = [int(10 * 1.8**index) for index in range(33)]
_BUCKETS_SECONDS = [bound / 1e6 for bound in BUCKETS_MICROSECONDS]
# This stands for the version in what is counted for a name as a whole.
NO_VERSION = 0


class CallLabels(NamedTuple):
    """The way that a call came in, in the words of OVMS's labels."""

    api: str
    interface: str
    method: str


OPENAI_CALL, OPENAI_STREAM = CallLabels("V3", "REST", "Unary"), CallLabels("V3", "REST", "Stream")
# These describe a process that all workers share, so each worker's figure is already the whole.
_SHARED_GAUGES = ("kv_cache_bytes", "kv_cache_used_bytes")


class ServableKind(StrEnum):
    MODEL = "model"
    PIPELINE = "pipeline"
    GRAPH = "graph"
    TASK = "task"


class Histogram:
    """How many durations fell into each bucket, and their sum."""

    __slots__ = ("buckets", "seconds")

    def __init__(self) -> None:
        # The last bucket is for what lies beyond every bound.
        self.buckets, self.seconds = [0] * (len(_BUCKETS_SECONDS) + 1), 0.0

    @classmethod
    def total(cls, timings: Iterable["Histogram"]) -> Self:
        total = cls()
        for timing in timings:
            total.merge(timing)
        return total

    @property
    def count(self) -> int:
        return sum(self.buckets)

    def add(self, seconds: float, times: int = 1) -> None:
        self.buckets[bisect_left(_BUCKETS_SECONDS, seconds)] += times
        self.seconds += seconds * times

    def merge(self, other: "Histogram") -> None:
        self.buckets = [ours + theirs for ours, theirs in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += other.seconds


def _timings() -> defaultdict:  # type: ignore[type-arg]
    return defaultdict(Histogram)


@dataclass(slots=True)
class NodeCounts:
    """How long the calls of one node of a graph waited, and how long they ran."""

    queued: Histogram = field(default_factory=Histogram)
    ran: Histogram = field(default_factory=Histogram)

    def merge(self, other: "NodeCounts") -> None:
        self.queued.merge(other.queued)
        self.ran.merge(other.ran)


@dataclass(slots=True)
class Counts:
    """What has been counted for one version of a model."""

    # These time inference requests, from when they were decoded until they were answered.
    succeeded: defaultdict[CallLabels, Histogram] = field(default_factory=_timings)
    failed: defaultdict[CallLabels, Histogram] = field(default_factory=_timings)
    # These count requests too, and each request in a batch is charged the whole batch's time.
    queued: Histogram = field(default_factory=Histogram)
    computed: Histogram = field(default_factory=Histogram)
    # A language model's first token is timed from when its request was queued, and each later one from the one before.
    first_token: Histogram = field(default_factory=Histogram)
    later_tokens: Histogram = field(default_factory=Histogram)
    # This times runs of the engine, by their number of rows.
    batches: defaultdict[int, Histogram] = field(default_factory=_timings)
    # This is how long each run of a graph lived.
    graph_runs: defaultdict[CallLabels, Histogram] = field(default_factory=_timings)
    nodes: defaultdict[str, NodeCounts] = field(default_factory=lambda: defaultdict(NodeCounts))
    # This times the requests that found their model asleep, until it was loaded.
    awaited_load: Histogram = field(default_factory=Histogram)
    shadow: ShadowTally | None = None
    # Events are counted and not timed.
    events: Counter[tuple[str, CallLabels | None]] = field(default_factory=Counter)
    # Gauges hold the state at the moment of the copy.
    gauges: Counter[str] = field(default_factory=Counter)
    last_run_at: float = 0

    def merge(self, other: "Counts") -> None:
        for name in ("succeeded", "failed", "batches", "graph_runs", "nodes"):
            # It is copied, since an engine's thread may add a key meanwhile.
            for key, timing in getattr(other, name).copy().items():
                getattr(self, name)[key].merge(timing)
        for name in ("queued", "computed", "first_token", "later_tokens", "awaited_load"):
            getattr(self, name).merge(getattr(other, name))
        if other.shadow and (not self.shadow or self.shadow.load_id < other.shadow.load_id):
            self.shadow = ShadowTally(other.shadow.load_id)
        if other.shadow and self.shadow and self.shadow.load_id == other.shadow.load_id:
            self.shadow.merge(other.shadow)
        self.events.update(other.events)
        for name, level in other.gauges.items():
            self.gauges[name] = max(self.gauges[name], level) if name in _SHARED_GAUGES else self.gauges[name] + level
        self.last_run_at = max(self.last_run_at, other.last_run_at)


class HasGauges(Protocol):
    def gauges(self) -> Mapping[str, int]: ...


@dataclass(slots=True)
class Counters(Counts):
    """The counts while they are being kept. They last across reloads, and only ever add up."""

    # Gauges are asked of these sources at each scrape, which costs a request nothing.
    sources: WeakSet[HasGauges] = field(default_factory=WeakSet)

    def count_run(self, waits: Iterable[tuple[float, int]], *, rows: int, took: float, runs: int = 1) -> None:
        """Each wait comes with the number of requests that had it. `rows` and `took` are those of one run."""
        for waited, requests in waits:
            self.queued.add(waited, requests)
            self.computed.add(took, requests)
        self.batches[rows].add(took, runs)
        self.last_run_at = time.time()

    def copy(self) -> Counts:
        counts = Counts()
        counts.merge(self)
        for source in self.sources:
            counts.gauges.update(source.gauges())
        return counts


@dataclass
class MetricsSnapshot:
    """Everything that one process has counted, or several."""

    models: defaultdict[tuple[str, int], Counts] = field(default_factory=lambda: defaultdict(Counts))
    refusals: Counter[str] = field(default_factory=Counter)
    # Each figure is under its metric's name.
    process: dict[str, float] = field(default_factory=dict)

    def without_gauges(self) -> "MetricsSnapshot":
        """What still holds after the process has ended."""
        models = {key: replace(counts, gauges=Counter()) for key, counts in self.models.items()}
        process = {name: value for name, value in self.process.items() if name.endswith("_total")}
        return MetricsSnapshot(defaultdict(Counts, models), self.refusals, process)

    def merge(self, other: "MetricsSnapshot", only: str | None = None) -> None:
        for key, counts in other.models.items():
            if not only or key[0] == only:
                self.models[key].merge(counts)
        self.refusals.update(other.refusals)
        for name, value in other.process.items():
            earlier = self.process.get(name)
            is_a_time = name == "process_start_time_seconds"
            self.process[name] = value if earlier is None else min(earlier, value) if is_a_time else earlier + value
