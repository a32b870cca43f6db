"""What all calls to one serving process share."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from corkage.errors import REFUSAL_REASONS
from corkage.runtime.byte_budget import ByteBudget
from corkage.telemetry.calls import CallRecord, observed
from corkage.telemetry.traces import Tracer


class Resources:
    """The budget of bytes, the count of refused calls, and whatever observes calls."""

    def __init__(self, max_bytes_in_flight: int, access_log: bool) -> None:
        self.budget, self._access_log = ByteBudget(max_bytes_in_flight), access_log
        self.refusals: Counter[str] = Counter()
        self.tracer: Tracer | None = None

    def count_refusal(self, error: Exception) -> None:
        """Counts the error if it turns a call away at a limit or for its key."""
        if reason := REFUSAL_REASONS.get(type(error)):
            self.refusals[reason] += 1

    @property
    def observes_calls(self) -> bool:
        return self._access_log or self.tracer is not None

    def observe(self, record: CallRecord, headers: Mapping[str, Any]) -> AbstractContextManager[None]:
        return observed(record, headers, self.tracer, access_log=self._access_log)
