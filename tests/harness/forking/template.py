"""The program of a template. It does the imports, and then forks for each request that it is sent."""

import atexit
import ctypes
import io
import os
import pickle
import resource
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

# Coverage wraps `os._exit` to save its data, and the forks that end here have none of their own.
from posix import _exit

from harness.forking import popen
from harness.forking.imports import Imports
from harness.forking.patches import run_patch

_PR_SET_NAME = 15


def main():
    connection = socket.socket(fileno=popen.moved_high(int(sys.argv[1])))
    # The tests' folder was put first only for this program's own imports.
    del sys.path[0]
    imports = Imports()
    is_first = True
    while True:
        request = _await_request(connection, imports, is_first)
        _, program = popen.split_command(request.command)
        # A handler starts none of Corkage's programs. Any other may, and can fork safely only now, without threads.
        if program[0] != "-m" or not (connection := _leave_a_template()):
            return _run(request.command)
        is_first = False


def _await_request(connection, imports, is_first):
    """Returns only in a fork, which then has all that the request asks for."""
    popen.prctl(_PR_SET_NAME, popen.TEMPLATE_NAME.encode())
    # A template ends with its connection, whatever signals its process group gets.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while True:
        message, descriptors, *_ = socket.recv_fds(connection, popen.MOST_REQUEST_BYTES, 64)
        if not message:
            (os._exit if is_first else _exit)(0)
        request = pickle.loads(message)
        if not imports.suit(request.environment):
            connection.send(b"0")
        elif _fork_an_orphan():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    _become(request, descriptors)
    connection.send(b"%d" % os.getpid())
    connection.close()
    imports.make_own(request.environment)
    return request


def _fork_an_orphan():
    """Gives True in the orphan, once the process that has asked for it has adopted it."""
    if parent := os.fork():
        os.waitpid(parent, 0)
        return False
    parent = os.pidfd_open(os.getpid())
    if os.fork():
        _exit(0)
    select.select([parent], [], [])
    os.close(parent)
    return True


def _become(request, descriptors):
    if request.starts_session:
        os.setsid()
    os.chdir(request.folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, request.open_files_limit)
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, request.priority)
    for descriptor, number in zip([*map(popen.moved_high, descriptors)], request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    popen.prctl(_PR_SET_NAME, b"python")
    _show_command(request.command)


def _show_command(command):
    """Tests know a process by its command line, which the kernel reads from the process's own memory."""
    with open("/proc/self/stat") as status:
        start, end = map(int, status.read().rpartition(")")[2].split()[45:47])
    shown = b"\0".join(map(os.fsencode, command))[: end - start - 1]
    ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)


def _leave_a_template():
    """Gives the new template its connection, and the program None."""
    ours, theirs = (
        socket.socket(fileno=popen.moved_high(end.detach())) for end in socket.socketpair(type=socket.SOCK_SEQPACKET)
    )
    # The name is set before the fork, so that no test ever takes the template for one of the program's children.
    popen.prctl(_PR_SET_NAME, popen.TEMPLATE_NAME.encode())
    if os.fork():
        popen.prctl(_PR_SET_NAME, b"python")
        theirs.close()
        popen.TemplateConnection(ours).take_over_popen()
        return None
    ours.close()
    # Whoever waits for the program's pipes or sockets to close must not wait for the template.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(nothing, number)
    os.closerange(3, popen.HIGH_DESCRIPTOR)
    return theirs


def _run(command):
    sys.orig_argv, (options, program) = command, popen.split_command(command)
    _open_streams(is_unbuffered="-u" in options or bool(os.environ.get("PYTHONUNBUFFERED")))
    run_patch(os.environ)
    if "-P" not in options:
        sys.path.insert(0, os.getcwd() if program[0] == "-m" else os.path.dirname(program[0]))
    if program[0] == "-m":
        sys.argv = program[1:]
        try:
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            if isinstance(ending.code, int):
                _exit_quickly(ending.code)
            raise
    else:
        sys.argv = program
        runpy.run_path(program[0], run_name="__main__")


def _exit_quickly(code):
    """It leaves out only the taking apart of every module, which costs more than most commands do."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _open_streams(is_unbuffered):
    """The template's own were set up for other files, and a terminal is buffered differently."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, is_direct = getattr(sys, name), is_unbuffered and number > 0
        raw = open(number, "wb" if number else "rb", 0 if is_direct else -1, closefd=False)  # noqa: SIM115
        by_line = not is_direct and (number == 2 or raw.isatty())
        new = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", by_line, is_direct)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
