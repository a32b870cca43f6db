"""The main loop of a child process."""

import socket
import sys
from collections.abc import Callable

from corkage.processes import die_with_parent
from corkage.servables.children.channel import Channel, Message


def answer_parent(answer: Callable[[Message], Message]) -> None:
    """Returns when the parent closes the channel."""
    die_with_parent()
    channel = Channel(socket.socket(fileno=int(sys.argv.pop())))
    channel.connection.set_inheritable(False)
    while True:
        try:
            message = channel.receive_some()
        except (EOFError, ConnectionError):
            return
        if message is not None:
            reply = answer(message)
            # Now, so that this reply can tell the parent that its memory is free.
            del message
            if rest := channel.start_sending(reply):
                channel.connection.sendall(rest)
            del reply
