"""What the server's processes ask of the operating system and of glibc. Elsewhere these do nothing."""

import ctypes
import os
import platform
import resource
import signal
import sys
from contextlib import suppress

_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1


def keep_freed_memory() -> None:
    """By default glibc hands each large buffer back to the kernel, and faulting it in again halves the request rate."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def allow_many_files() -> None:
    """Each connection and each block of shared memory takes a descriptor, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def die_with_parent() -> None:
    """For a child process: only its parent ends it, and it never outlives the thread that started it."""
    # A service manager may signal every process, while the parent still has requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # Its own forks, such as a multiprocessing pool's, must still obey `terminate`.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if _GLIBC:
        _GLIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_exit(code: int) -> str:
    return f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
