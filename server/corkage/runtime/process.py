"""What the server's processes ask of the operating system and of glibc. Without glibc, less is done."""

import ctypes
import gc
import logging
import os
import platform
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1
_ONEDNN_CACHE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"

_is_own_process = False


def keep_freed_memory() -> None:
    """By default glibc hands each large buffer back to the kernel, and faulting it in again halves the request rate."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def map_large_buffers() -> None:
    """Each goes back to the kernel once it is freed. Left in the heap, the old copies of a growing one would add up."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def tune_process() -> None:
    """Settings that affect the whole process, and so are made only in processes that are Corkage's own."""
    import cv2

    global _is_own_process
    _is_own_process = True
    keep_freed_memory()
    allow_many_open_files()
    # Requests decode images side by side, so a thread pool within each would only fight the engines for cores.
    cv2.setNumThreads(1)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def allow_many_open_files() -> None:
    """Each connection and each block of shared memory takes a descriptor, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def shrink_onednn_cache() -> None:
    """OpenVINO's CPU kernels are also kept in a cache of the whole process, whose size is read at its first use."""
    if _is_own_process and _ONEDNN_CACHE not in os.environ:
        # This leaves `os.environ` alone, so a handler's PyTorch, which reads the same variable, does not inherit it.
        os.putenv(_ONEDNN_CACHE, "32")


def keep_scratch_files_in(cache_folder: Path) -> None:
    """Under a read-only root, the cache may be the only place that libraries can write to."""
    os.environ.setdefault("HF_XET_CACHE", str(cache_folder.absolute() / "huggingface/xet"))
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        with suppress(OSError):
            (folder := cache_folder.absolute() / "tmp").mkdir(parents=True, exist_ok=True)
            # Unlike `tempfile.tempdir`, the variable also reaches child processes and native code.
            os.environ["TMPDIR"] = str(folder)


def freeze_heap() -> None:
    """What exists once the models have loaded stays, so collections need not walk it. That keeps their pauses short."""
    return_freed_memory()
    gc.freeze()


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class Program(NamedTuple):
    """What a child process runs."""

    arguments: Sequence[str]
    python: str = sys.executable
    # These are added to the environment.
    variables: Mapping[str, str] = {}


def start_program(program: str | Program, *descriptors: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """A child process, and a socket to it. The child finds the descriptor of its end as its last argument.

    A string names one of the server's modules.
    """
    arguments, python, variables = Program(["-m", program]) if isinstance(program, str) else program
    ours, theirs = socket.socketpair()
    with theirs:
        # asyncio's subprocesses fork under uvloop, which copies the page tables of every loaded model.
        process = subprocess.Popen(
            [python, "-P", "-u", *arguments, str(theirs.fileno())],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *descriptors],
            start_new_session=True,
        )
    ours.setblocking(False)
    if _GLIBC and os.sched_getscheduler(0) == os.SCHED_IDLE:
        use_only_spare_time(process.pid)
    return process, ours


def use_only_spare_time(process_id: int) -> None:
    """A process that has just been started, and all that it starts, will give way to every other at once."""
    if _GLIBC:
        with suppress(OSError):
            os.sched_setscheduler(process_id, os.SCHED_IDLE, os.sched_param(0))
            # Outside a container, the kernel first shares time out among sessions, and each child has its own.
            Path(f"/proc/{process_id}/autogroup").write_text("19")


def exit_at_once(code: int) -> NoReturn:
    """An ordinary exit would wait for threads that cannot be interrupted, such as a download or a compilation."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)


def connect_to_parent() -> socket.socket:
    """A child process calls this first. From then on only its parent ends it, and it dies with the parent's thread."""
    # A service manager may signal every process, while the parent still has requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # Its own forks, such as a multiprocessing pool's, must still obey `terminate`.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if _GLIBC:
        _GLIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = socket.socket(fileno=int(sys.argv.pop()))
    connection.set_inheritable(False)
    return connection


def describe_exit(code: int) -> str:
    return f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
