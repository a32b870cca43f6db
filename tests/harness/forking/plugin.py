"""Gives each of pytest's processes a template, and lets a test do without it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.forking import popen

_PROGRAM = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from harness.forking.template import main
main()
"""
# A fork writes its command line over the template's, which has to be long enough.
_ROOM = " " * 2000


def pytest_addoption(parser):
    parser.addoption("--real_starts", action="store_true", help="start every process afresh instead of forking it")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_start: its processes start afresh instead of being forked")
    only_hands_out = getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput")
    if not (config.option.real_starts or config.option.collectonly or only_hands_out) and _can_fork():
        config.pluginmanager.register(_Template())


def _can_fork():
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return True


class _Template:
    def __init__(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), _ROOM]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._template = popen.TemplateConnection(ours)
        self._template.take_over_popen()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self._template.is_used = not item.get_closest_marker("real_start")
        if self._process.poll() is not None:
            pytest.fail("The template has ended, probably in the imports of harness/forking/imports.py.", False)

    def pytest_unconfigure(self):
        self._template.is_used = False
        # Unlike closing, this also works while a fork of this process holds the socket.
        self._template.connection.shutdown(socket.SHUT_RDWR)
        self._process.wait()
