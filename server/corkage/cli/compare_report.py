"""Judges the compared answers, and prints the agreement, the worst cases and the latencies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage.cli.tables import print_table
from corkage.tools.comparing import Case, Side, largest_share
from corkage.verification.comparison import TOLERANCES, ComparedOutput


class Limits(NamedTuple):
    # If this is None, scores may differ by any amount, and the other outputs as far as FP32's rounding explains.
    tolerance: float | None
    min_top_class: float | None

    def allow(self, output: ComparedOutput) -> bool:
        if self.tolerance is not None:
            return output.difference.share <= self.tolerance
        return output.difference.share < math.inf if output.rows else output.difference.share <= TOLERANCES["FP32"]


def summarize(sides: Sequence[Side], cases: Sequence[Case], limits: Limits, most_cases: int) -> dict[str, Any]:
    by_name = defaultdict[str, list[ComparedOutput]](list)
    for output in (output for case in cases for output in case.outputs):
        by_name[output.name].append(output)
    outputs = [_output(name, compared, limits) for name, compared in by_name.items()]
    failed = sum(bool(case.failure) for case in cases)
    different = sum(not all(map(limits.allow, case.outputs)) for case in cases)

    objections = [f"{failed} of {len(cases)} requests failed"] if failed else []
    objections += [f"{different} of {len(cases)} answers differ by more than the tolerance"] if different else []
    if (least := limits.min_top_class) is not None:
        shares = {each["name"]: each["same_top_class"] for each in outputs if each["same_top_class"] is not None}
        objections += [
            f"{name!r} keeps its top class in {share:.2%} of rows, and not {least:.2%}"
            for name, share in shares.items()
            if share < least
        ]
        objections += ["no output holds the scores of classes"] if outputs and not shares else []

    def badness(case: Case) -> tuple[bool, bool, int, float]:
        changed_rows = sum(output.rows - output.kept for output in case.outputs)
        return bool(case.failure), not all(map(limits.allow, case.outputs)), changed_rows, largest_share(case)

    worst = sorted((case for case in cases if any(badness(case))), key=badness, reverse=True)[:most_cases]
    return {
        "agree": not objections,
        "objections": objections,
        "requests": len(cases),
        "failed": failed,
        "different": different,
        "sides": [_side(side) for side in sides],
        "outputs": outputs,
        "worst": [{"request": case.label, "finding": _finding(case)} for case in worst],
    }


def _output(name: str, compared: Sequence[ComparedOutput], limits: Limits) -> dict[str, Any]:
    rows, kept = sum(each.rows for each in compared), sum(each.kept for each in compared)
    gaps = [each.difference.gap for each in compared if each.difference.gap < math.inf]
    return {
        "name": name,
        "compared": len(compared),
        "agreeing": sum(map(limits.allow, compared)),
        "largest_difference": max(gaps, default=None),
        "same_top_class": kept / rows if rows else None,
    }


def _side(side: Side) -> dict[str, Any]:
    percentiles = np.percentile(side.seconds, [50, 95, 100]) * 1000 if side.seconds else [None] * 3
    return {
        "url": side.url,
        "model": side.model,
        "versions": sorted(side.answering_versions),
        "calls": len(side.seconds),
        **dict(zip(("median_ms", "p95_ms", "slowest_ms"), percentiles, strict=True)),
    }


def _finding(case: Case) -> str:
    if case.failure:
        return case.failure
    worst = max(case.outputs, key=lambda output: output.difference.share)
    changed = [
        f"{o.name!r} has another top class in {o.rows - o.kept} of {o.rows} rows"
        for o in case.outputs
        if o.kept < o.rows
    ]
    return "; ".join([str(worst), *changed])


def show(report: dict[str, Any]) -> None:
    rows = [
        [title, side["url"], side["model"], side["versions"], side["calls"]]
        + [_formatted(side[key], ".2f") for key in ("median_ms", "p95_ms", "slowest_ms")]
        for title, side in zip(("First", "Other"), report["sides"], strict=True)
    ]
    print_table("Latency", rows, ("Side", "Server", "Model", "Version", "Calls", "Median ms", "95% ms", "Slowest ms"))
    rows = [
        [
            each["name"],
            f"{each['agreeing']} of {each['compared']}",
            _formatted(each["largest_difference"], ".3g"),
            _formatted(each["same_top_class"], ".2%"),
        ]
        for each in report["outputs"]
    ]
    if rows:
        print_table("Agreement", rows, ("Output", "Agreeing", "Largest difference", "Same top class"))
    if report["worst"]:
        print_table("Worst cases", [list(case.values()) for case in report["worst"]], ("Request", "Finding"))
    count = report["requests"]
    agreed = f"They agree on {'the request' if count == 1 else f'all {count} requests'}."
    print(f"They do not agree: {'; '.join(report['objections'])}." if report["objections"] else agreed)


def _formatted(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
