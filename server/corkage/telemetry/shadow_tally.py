"""How a shadow's answers and times compare with those that were served."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any

OUTCOMES = ("same", "different", "failed", "dropped")
# Times are medians over this many recent copies, since one that had to wait for the processor would spoil a mean.
_TIMED_COPIES = 256


@dataclass
class ShadowTally:
    """It starts afresh when the shadow's files or settings change, since they may have been corrected."""

    load_id: int
    outcomes: Counter[str] = field(default_factory=Counter)
    largest_difference: float = 0
    # These count the rows of scores that were compared, and those whose best class was the same.
    rows: int = 0
    same_top_class: int = 0
    # Each pair is the run time of the served version and that of the shadow.
    seconds: list[tuple[float, float]] = field(default_factory=list)
    last_difference: str | None = None
    last_failure: str | None = None

    def merge(self, other: "ShadowTally") -> None:
        self.outcomes.update(other.outcomes)
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.rows, self.same_top_class = self.rows + other.rows, self.same_top_class + other.same_top_class
        self.seconds = [*self.seconds, *other.seconds][-_TIMED_COPIES:]
        self.last_difference = other.last_difference or self.last_difference
        self.last_failure = other.last_failure or self.last_failure

    @property
    def median_seconds(self) -> dict[str, float]:
        sides = zip(("served", "shadow"), zip(*self.seconds, strict=True), strict=False)
        return {side: median(times) for side, times in sides}

    def describe(self) -> dict[str, Any]:
        compared, times = self.outcomes["same"] + self.outcomes["different"], self.median_seconds
        return {
            "compared": compared,
            **{outcome: self.outcomes[outcome] for outcome in OUTCOMES},
            "largest_difference": self.largest_difference if compared else None,
            "same_top_class": self.same_top_class / self.rows if self.rows else None,
            **{f"{side}_ms": round(times[side] * 1000, 3) if times else None for side in ("served", "shadow")},
            "last_difference": self.last_difference,
            "last_failure": self.last_failure,
        }
