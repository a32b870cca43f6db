"""What has been counted for one version of a model. It lasts across reloads, and only ever adds up."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Tally:
    count: int = 0
    seconds: float = 0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds

    def as_statistic(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


@dataclass(slots=True)
class Counters:
    # Requests, from when they were decoded until they were answered.
    succeeded: Tally = field(default_factory=Tally)
    failed: Tally = field(default_factory=Tally)
    # Requests too. Each in a batch is charged the whole batch's time.
    queued: Tally = field(default_factory=Tally)
    computed: Tally = field(default_factory=Tally)
    # Runs, by their number of rows.
    batches: dict[int, Tally] = field(default_factory=dict)
    last_run_at: float = 0

    def count_run(self, *, requests: int, rows: int, waited: float, took: float) -> None:
        """`waited` is the sum over the requests."""
        self.queued.add(waited, requests)
        self.computed.add(took * requests, requests)
        (self.batches.get(rows) or self.batches.setdefault(rows, Tally())).add(took)
        self.last_run_at = time.time()

    def as_statistics(self) -> dict[str, Any]:
        """In the form of Triton's extension, whose readers expect every field. Copies are not timed apart here."""
        batches = sorted(self.batches.copy().items())

        def stages(computed: Tally) -> dict[str, Any]:
            untimed = Tally(computed.count).as_statistic()
            return {"compute_input": untimed, "compute_infer": computed.as_statistic(), "compute_output": untimed}

        tallies = {"success": self.succeeded, "fail": self.failed, "queue": self.queued}
        tallies |= dict.fromkeys(["cache_hit", "cache_miss"], Tally())
        return {
            "last_inference": round(self.last_run_at * 1000),
            "inference_count": sum(rows * tally.count for rows, tally in batches),
            "execution_count": sum(tally.count for _, tally in batches),
            "inference_stats": {name: tally.as_statistic() for name, tally in tallies.items()} | stages(self.computed),
            "batch_stats": [{"batch_size": rows, **stages(tally)} for rows, tally in batches],
        }
