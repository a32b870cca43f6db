"""How many cores the process may really use. In a container, `os.cpu_count()` gives the host's."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, capped by the tightest cgroup quota, rounded up."""
    return min([visible_cores(), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A parent's quota binds too, and a container may see its own group mounted as the root.
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents)):
            if controllers:
                limit = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                limit = _read(folder / "cpu.max").split()
            if len(limit) == 2 and all(number.isdigit() for number in limit):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
