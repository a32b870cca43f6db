"""Judges the compared answers, and sums up their agreement, the worst cases and the latencies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage.tools.comparing.sides import Case, Side, largest_share
from corkage.verification.agreement import Agreement, by_output
from corkage.verification.comparison import TOLERANCES


class Limits(NamedTuple):
    # If this is None, scores may differ by any amount, and the other outputs as far as FP32's rounding explains.
    tolerance: float | None
    min_top_class: float | None

    def allow(self, output: Agreement) -> bool:
        default = math.inf if output.rows else TOLERANCES["FP32"]
        return output.is_within(default if self.tolerance is None else self.tolerance)


def summarize(sides: Sequence[Side], cases: Sequence[Case], limits: Limits, most_cases: int) -> dict[str, Any]:
    compared = [output for case in cases for output in case.outputs]
    outputs = [_output(total, compared, limits) for total in by_output(compared)]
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
        changed_rows = sum(output.rows - output.top_class_kept for output in case.outputs)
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


def _output(total: Agreement, compared: Sequence[Agreement], limits: Limits) -> dict[str, Any]:
    allowed = [limits.allow(each) for each in compared if each.output == total.output]
    return {
        "name": total.output,
        "compared": len(allowed),
        "agreeing": sum(allowed),
        "largest_difference": total.largest_gap,
        "same_top_class": total.top_class_kept / total.rows if total.rows else None,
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
    worst = max(case.outputs, key=lambda output: output.worst.share)
    changed = [
        f"{each.output!r} has another top class in {each.rows - each.top_class_kept} of {each.rows} rows"
        for each in case.outputs
        if each.top_class_kept < each.rows
    ]
    return "; ".join([f"{worst.output!r} {worst.worst.text}", *changed])
