"""Makes `subprocess.Popen` ask a template for the programs that it can run."""

import ctypes
import fcntl
import inspect
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple

# A template bears this name, also once it has ended.
TEMPLATE_NAME = "test-template"
MOST_REQUEST_BYTES = 2**17
# Descriptors from this one up are out of the way of those that a program expects under their own numbers.
HIGH_DESCRIPTOR = 900
prctl = getattr(ctypes.CDLL(None), "prctl", None)
_PR_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child
_SIGNATURE = inspect.signature(_execute_child)
_UNSUPPORTED = ("executable", "preexec_fn", "shell", "gid", "gids", "uid")


class Request(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    folder: str
    # These are the numbers that the descriptors which come with the request get in the program.
    descriptors: list[int]
    starts_session: bool
    open_files_limit: tuple[int, int]
    priority: int


def split_command(command):
    """The interpreter's options, and the rest."""
    options = []
    for each in command[1:]:
        if each not in ("-P", "-u"):
            break
        options.append(each)
    return options, command[1 + len(options) :]


def moved_high(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR)
    os.close(descriptor)
    return moved


class TemplateConnection:
    """The template has to be a descendant of this process, which can adopt no other."""

    def __init__(self, connection):
        self.connection, self.is_used = connection, True
        self._owner, self._turn = os.getpid(), threading.Lock()

    def take_over_popen(self):
        def execute_child(*arguments, **options):
            given = _SIGNATURE.bind(*arguments, **options).arguments
            if not self._start(given["self"], given):
                _execute_child(*arguments, **options)

        subprocess.Popen._execute_child = execute_child

    def _start(self, process, given):
        if not self.is_used or os.getpid() != self._owner or any(map(given.get, _UNSUPPORTED)):
            return False
        command = [*map(os.fsdecode, given["args"])] if isinstance(given["args"], list | tuple) else [""]
        if not _is_corkage(command):
            return False
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        descriptors = {number: number if stream == -1 else stream for number, stream in enumerate(streams)}
        descriptors |= {number: number for number in given["pass_fds"]}
        request = Request(
            command,
            {name: os.fspath(value) for name, value in (os.environ if given["env"] is None else given["env"]).items()},
            os.path.abspath(given["cwd"] or "."),
            list(descriptors),
            given["start_new_session"],
            resource.getrlimit(resource.RLIMIT_NOFILE),
            os.getpriority(os.PRIO_PROCESS, 0),
        )
        with self._turn, _adopting_orphans():
            socket.send_fds(self.connection, [pickle.dumps(request)], list(descriptors.values()))
            process_id = int(self.connection.recv(16))
        if process_id:
            process.pid, process._child_created = process_id, True
            pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            process._close_pipe_fds(*map(given.get, pipes))
        return bool(process_id)


def _is_corkage(command):
    """Whether it runs one of Corkage's modules, or the script that starts a handler."""
    program = [*split_command(command)[1], "", ""]
    is_ours = program[1].split(".")[0] == "corkage" if program[0] == "-m" else program[0].endswith("/launcher.py")
    return command[0] == sys.executable and is_ours


@contextmanager
def _adopting_orphans():
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
