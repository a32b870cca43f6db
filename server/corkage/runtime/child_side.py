"""The main loop of a child process."""

import os
import socket
import sys
from collections.abc import Callable

from corkage.runtime.channel import Channel, Message
from corkage.runtime.process import die_with_parent


def answer_parent(answer: Callable[[Message], Message]) -> None:
    """Returns when the parent closes the channel."""
    die_with_parent()
    channel = Channel(socket.socket(fileno=int(sys.argv.pop())))
    channel.connection.set_inheritable(False)
    own_process = os.getpid()
    while True:
        try:
            received = channel.receive_some()
        except (EOFError, ConnectionError):
            return
        if received is not None:
            origin, message = received
            reply = answer(message)
            if os.getpid() != own_process:
                # A fork of the handler has returned or raised. It must neither reply nor take the next call.
                os._exit(1)
            # Now, so that this reply can tell the parent that its memory is free.
            del received, message
            if rest := channel.start_sending(origin.call, reply):
                channel.connection.sendall(rest)
            del reply
