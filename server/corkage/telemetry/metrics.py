"""A snapshot as Prometheus's text. prometheus_client cannot write it, since it adds `_total` to every counter."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from corkage.errors import REFUSAL_REASONS
from corkage.telemetry.counters import (
    BUCKETS_MICROSECONDS,
    NO_VERSION,
    OPENAI_CALL,
    OPENAI_STREAM,
    CallLabels,
    Counts,
    Histogram,
    MetricsSnapshot,
    ServableKind,
)
from corkage.telemetry.metric_names import METRICS
from corkage.telemetry.shadow_tally import OUTCOMES, ShadowTally

_INTERFACES = ("REST", "gRPC")
_BATCH_BUCKETS = [2**index for index in range(11)]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_MODEL_GAUGES = {
    "ovms_streams": "streams",
    "ovms_current_requests": "in_progress",
    "ovms_infer_req_queue_size": "slots",
    "ovms_infer_req_active": "running",
    "corkage_queue_depth": "waiting",
}


def _labels_for(api: str, *methods: str) -> list[CallLabels]:
    return [CallLabels(api, interface, method) for interface, method in product(_INTERFACES, methods)]


# These have their series from the start, so that a rate sees the first call.
_INFER = _labels_for("KServe", "ModelInfer") + _labels_for("TensorFlowServing", "Predict")
_METADATA = _labels_for("KServe", "ModelMetadata") + _labels_for("TensorFlowServing", "GetModelMetadata")
_READY = _labels_for("KServe", "ModelReady") + _labels_for("TensorFlowServing", "GetModelStatus")
_INTO_GRAPHS = [*_labels_for("KServe", "ModelInfer"), CallLabels("KServe", "gRPC", "ModelInferStream")]


class ModelSeries(NamedTuple):
    """A name that the repository knows. A name that only a client has sent never becomes a label."""

    name: str
    versions: Mapping[int, ServableKind]
    # This is None if the model has been removed.
    is_ready: bool | None
    is_loaded: bool
    may_sleep: bool
    events: Mapping[str, int]
    # Only a model with weights has these.
    shares: Mapping[int, float]
    shadow: int | None
    # These count each version's checked answers, by what became of them.
    spot_checks: Mapping[int, Mapping[str, int]]


def process_figures() -> dict[str, float]:
    from prometheus_client import ProcessCollector

    return {
        sample.name: sample.value for family in ProcessCollector(registry=None).collect() for sample in family.samples
    }


def render_metrics(snapshot: MetricsSnapshot, series: Iterable[ModelSeries], chosen: Collection[str]) -> str:
    page = _Page(chosen)
    for model in series:
        name, versions = model.name, model.versions
        _add_model(page, model, snapshot.models[name, NO_VERSION])
        if model.shadow:
            tally = snapshot.models[name, model.shadow].shadow or ShadowTally(0)
            _add_shadow(page, tally, name=name, version=model.shadow)
        of_graphs = Counts()
        for version, kind in versions.items():
            for node, counts in snapshot.models[name, version].nodes.items():
                page.add_timing("corkage_node_queue_time_us", counts.queued, name=name, version=version, node=node)
                page.add_timing("corkage_node_run_time_us", counts.ran, name=name, version=version, node=node)
            if kind is ServableKind.GRAPH:
                of_graphs.merge(snapshot.models[name, version])
            else:
                _add_version(page, snapshot.models[name, version], kind, name=name, version=version)
        if ServableKind.GRAPH in versions.values():
            _add_graph(page, of_graphs, name)
        elif calls := {call for v, kind in versions.items() for call in _task_calls(snapshot.models[name, v], kind)}:
            _add_task_as_graph(page, [snapshot.models[name, version] for version in versions], sorted(calls), name)
    for reason in REFUSAL_REASONS.values():
        page.add("corkage_requests_refused_total", snapshot.refusals[reason], reason=reason)
    for metric, value in snapshot.process.items():
        page.add(metric, value)
    return page.text()


def _add_model(page: "_Page", model: ModelSeries, counts: Counts) -> None:
    name, events = model.name, model.events
    page.add("corkage_loads_total", events["loads"], name=name)
    page.add("corkage_load_failures_total", events["load_failures"], name=name)
    if model.is_ready is not None:
        page.add("corkage_model_ready", int(model.is_ready), name=name)
        page.add("corkage_model_loaded", int(model.is_loaded), name=name)
    if model.may_sleep:
        for reason in ("idle", "limit"):
            page.add("corkage_evictions_total", events[f"evictions_{reason}"], name=name, reason=reason)
        page.add_timing("corkage_load_wait_time_us", counts.awaited_load, name=name)
    for version, share in model.shares.items():
        page.add("corkage_routed_share", share, name=name, version=version)
    for version, outcomes in model.spot_checks.items():
        for outcome, count in outcomes.items():
            page.add("corkage_spot_checks_total", count, name=name, version=version, outcome=outcome)
    _add_calls(page, counts, _READY, name=name)


def _add_shadow(page: "_Page", tally: ShadowTally, **labels: object) -> None:
    for outcome in OUTCOMES:
        page.add("corkage_shadow_copies_total", tally.outcomes[outcome], outcome=outcome, **labels)
    page.add("corkage_shadow_largest_difference", tally.largest_difference, **labels)
    page.add("corkage_shadow_rows_total", tally.rows, **labels)
    page.add("corkage_shadow_same_top_class_total", tally.same_top_class, **labels)
    for side, seconds in tally.median_seconds.items():
        page.add("corkage_shadow_median_time_us", round(seconds * 1e6), side=side, **labels)


def _add_calls(page: "_Page", counts: Counts, calls: Iterable[CallLabels], **labels: object) -> None:
    for call in calls:
        page.add("ovms_requests_success", counts.events["success", call], **call._asdict(), **labels)
        page.add("ovms_requests_fail", counts.events["fail", call], **call._asdict(), **labels)


def _add_version(page: "_Page", counts: Counts, kind: ServableKind, **labels: object) -> None:
    _add_calls(page, counts, _METADATA, **labels)
    for call in dict.fromkeys([*_INFER, *_task_calls(counts, kind), *counts.succeeded, *counts.failed]):
        page.add("ovms_requests_success", counts.succeeded[call].count, **call._asdict(), **labels)
        page.add("ovms_requests_fail", counts.failed[call].count, **call._asdict(), **labels)
    for interface in _INTERFACES:
        times = Histogram.total(timing for call, timing in counts.succeeded.items() if call.interface == interface)
        page.add_timing("ovms_request_time_us", times, interface=interface, **labels)
    if kind is ServableKind.PIPELINE:
        return
    page.add_timing("ovms_inference_time_us", counts.computed, **labels)
    page.add_timing("ovms_wait_for_infer_req_time_us", counts.queued, **labels)
    for metric, level in _MODEL_GAUGES.items():
        page.add(metric, counts.gauges[level], **labels)
    if "kv_cache_bytes" in counts.gauges or counts.first_token.count:
        _add_language_model(page, counts, labels)
    runs = {rows: timing.count for rows, timing in counts.batches.items()}
    within = [sum(count for rows, count in runs.items() if rows <= bound) for bound in _BATCH_BUCKETS]
    total = sum(rows * count for rows, count in runs.items())
    page.add_histogram("corkage_batch_size", _BATCH_BUCKETS, [*within, sum(runs.values())], total, labels)


def _add_language_model(page: "_Page", counts: Counts, labels: Mapping[str, object]) -> None:
    page.add_timing("corkage_time_to_first_token_us", counts.first_token, **labels)
    page.add_timing("corkage_time_per_token_us", counts.later_tokens, **labels)
    for event in ("prompt_tokens", "generated_tokens"):
        page.add(f"corkage_{event}_total", counts.events[event, None], **labels)
    for gauge in ("kv_cache_bytes", "kv_cache_used_bytes"):
        page.add(f"corkage_{gauge}", counts.gauges[gauge], **labels)


def _add_graph(page: "_Page", counts: Counts, name: str) -> None:
    """OVMS gives a graph other metrics than a model, and no version."""
    _add_calls(page, counts, _METADATA, name=name)
    for call in dict.fromkeys([*_INTO_GRAPHS, *counts.succeeded, *counts.failed]):
        for event in ("requests_accepted", "requests_rejected", "responses", "graph_error"):
            page.add(f"ovms_{event}", counts.events[event, call], **call._asdict(), name=name)
    page.add("ovms_current_graphs", counts.gauges["in_progress"], name=name)
    for method in dict.fromkeys(call.method for call in (*_INTO_GRAPHS, *counts.graph_runs)):
        times = Histogram.total(timing for call, timing in counts.graph_runs.items() if call.method == method)
        page.add_timing("ovms_graph_processing_time_us", times, method=method, name=name)


def _task_calls(counts: Counts, kind: ServableKind) -> list[CallLabels]:
    """The kinds of call on the OpenAI-style routes that a version has had, or is sure to take."""
    expected = {OPENAI_CALL: kind is ServableKind.TASK, OPENAI_STREAM: "kv_cache_bytes" in counts.gauges}
    return [
        call for call, is_expected in expected.items() if is_expected or call in {*counts.succeeded, *counts.failed}
    ]


def _add_task_as_graph(page: "_Page", versions: list[Counts], calls: Iterable[CallLabels], name: str) -> None:
    """To OVMS a task is a graph, so that is where its users' dashboards look for these calls."""
    page.add("ovms_current_graphs", sum(counts.gauges["in_progress"] for counts in versions), name=name)
    for call in calls:
        answered = Histogram.total(counts.succeeded[call] for counts in versions)
        rejected = sum(counts.events["requests_rejected", call] for counts in versions)
        events = {"requests_accepted": answered.count, "responses": answered.count, "requests_rejected": rejected}
        for event, count in events.items():
            page.add(f"ovms_{event}", count, **call._asdict(), name=name)
        page.add_timing("ovms_graph_processing_time_us", answered, method=call.method, name=name)


class _Page:
    def __init__(self, chosen: Collection[str]) -> None:
        self._lines: dict[str, list[str]] = {metric: [] for metric in METRICS if metric in chosen}

    def add(self, metric: str, value: float, **labels: object) -> None:
        if metric in self._lines:
            self._lines[metric].append(f"{metric}{{{_labels(labels)}}} {value}" if labels else f"{metric} {value}")

    def add_timing(self, metric: str, timing: Histogram, **labels: object) -> None:
        microseconds = round(timing.seconds * 1e6)
        self.add_histogram(metric, BUCKETS_MICROSECONDS, list(accumulate(timing.buckets)), microseconds, labels)

    def add_histogram(
        self, metric: str, bounds: Sequence[int], within: Sequence[int], total: int, labels: Mapping[str, object]
    ) -> None:
        if metric in self._lines:
            text = _labels(labels)
            self._lines[metric] += [
                f"{metric}_count{{{text}}} {within[-1]}",
                f"{metric}_sum{{{text}}} {total}",
                *(f'{metric}_bucket{{{text},le="{le}"}} {n}' for le, n in zip([*bounds, "+Inf"], within, strict=True)),
            ]

    def text(self) -> str:
        return "".join(
            "\n".join([f"# HELP {metric} {METRICS[metric][1]}", f"# TYPE {metric} {METRICS[metric][0]}", *lines, ""])
            for metric, lines in self._lines.items()
            if lines
        )


def _labels(labels: Mapping[str, object]) -> str:
    return ",".join(f'{key}="{str(value).translate(_ESCAPES)}"' for key, value in sorted(labels.items()))
