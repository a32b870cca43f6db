"""How much memory the process may really use. In a container, the system's own figures are the host's."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from corkage.devices.control_groups import group_folders, read_value

# The kernel cannot free these by dropping cached files. Each version of control groups has its own names for them.
_HELD = re.compile(r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", re.MULTILINE)


class Memory(NamedTuple):
    limit: int
    available: int


def usable_memory(root: Path = Path("/")) -> Memory:
    """The machine's memory, capped by the tightest limit of a control group. It is read anew at each call."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    kibibytes = re.search(r"MemAvailable: *(\d+)", read_value(root / "proc/meminfo"))
    available = int(kibibytes[1]) * 1024 if kibibytes else limit
    for folder in group_folders("memory", root):
        text = read_value(folder / "memory.max") or read_value(folder / "memory.limit_in_bytes")
        if text.isdigit():
            held = sum(map(int, _HELD.findall(read_value(folder / "memory.stat"))))
            limit, available = min(limit, int(text)), min(available, int(text) - held)
    return Memory(limit, max(0, available))
