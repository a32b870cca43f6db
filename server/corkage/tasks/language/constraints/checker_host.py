"""The program that writes grammars and checks answers. It forks for each connection that it is sent."""

import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

from corkage.runtime.children.frames import frame, receive_frame
from corkage.runtime.process import connect_to_parent
from corkage.tasks.language.constraints import checks
from corkage.tasks.language.constraints.checker import BRIEF_SECONDS

# Without a limit, a schema that explodes could make the kernel kill the model's process for its memory.
_MOST_MORE_BYTES = 2**28


def _fork_on_demand(parent: socket.socket) -> None:
    # The kernel then reaps them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    parent.close()
                    _answer(connection)
                finally:
                    os._exit(0)


def _answer(connection: socket.socket) -> None:
    """Each reply is a result and an objection, one of which is None."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        most = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + _MOST_MORE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    connection.sendall(frame("started"))
    while True:
        seconds, name, *arguments = receive_frame(connection)
        os.nice(10 if seconds > BRIEF_SECONDS else 0)
        # This counts only the time for which the process runs, and then ends it, even within native code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply: tuple[object, str | None]
        try:
            reply = getattr(checks, name)(*arguments), None
        except Exception as error:
            reply = None, checks.objection_in(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(frame(reply))


if __name__ == "__main__":
    _fork_on_demand(connect_to_parent())
