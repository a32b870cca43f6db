"""How much memory a running server holds."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def megabytes(server):
    """Resident memory, summed over the server and all its children."""
    total = 0
    for process in (psutil.Process(server.process.pid), *server.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def status_bytes(server, field):
    """One of the kernel's figures for the main process, such as VmRSS for its memory or VmHWM for the peak of that."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def reset_peak(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
