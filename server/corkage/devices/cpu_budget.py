"""How many cores the process may really use. In a container, `os.cpu_count()` gives the host's."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from corkage.devices.control_groups import group_folders, read_value


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, capped by the tightest cgroup quota, rounded up."""
    return min([visible_cores(), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    for folder in group_folders("cpu", root):
        of_version_1 = (read_value(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period"))
        limit = read_value(folder / "cpu.max").split() or list(of_version_1)
        if len(limit) == 2 and all(number.isdigit() for number in limit):
            yield int(limit[0]) / int(limit[1])
