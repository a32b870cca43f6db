"""How many of a version's live answers have been checked, and what was found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

# An answer is unsteady if the reference's own depends on rounding, as at a near tie.
SpotOutcome = Literal["same", "unsteady", "different", "skipped"]


@dataclass(frozen=True)
class SpotTally:
    """It lasts while a version moves from one way to the next, and starts afresh when its files or settings change."""

    outcomes: Counter[str] = field(default_factory=Counter)
    # For the way that serves, this is the largest share of an output's largest value, as in verification.
    largest_difference: float | None = None
    # In a quicker precision, this says in words how well recent answers have kept the accuracy.
    exactness: str | None = None
    last_finding: str | None = None
    last_skipped_because: str | None = None

    @property
    def checked(self) -> int:
        return self.outcomes.total() - self.outcomes["skipped"]

    @property
    def counts(self) -> dict[str, int]:
        return {each: self.outcomes[each] for each in get_args(SpotOutcome)}

    def describe(self) -> dict[str, Any]:
        others = {key: value for key, value in vars(self).items() if key != "outcomes"}
        return {"checked": self.checked, **self.counts, **others}
