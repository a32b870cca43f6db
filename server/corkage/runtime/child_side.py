"""The main loop of a child process."""

import os
from collections.abc import Callable

from corkage.runtime.channel import Channel, Message
from corkage.runtime.process import connect_to_parent


def answer_parent(answer: Callable[[Message], Message]) -> None:
    """Returns when the parent closes the channel."""
    channel = Channel(connect_to_parent())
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
            # The request is dropped first, so that this reply can tell the parent that its memory is free.
            del received, message
            if rest := channel.start_sending(origin.call, reply):
                channel.connection.sendall(rest)
            del reply
