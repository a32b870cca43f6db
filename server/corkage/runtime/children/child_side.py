"""The main loop of a child process."""

import os
from collections.abc import Callable

from corkage.runtime.children.channel import Channel, Message
from corkage.runtime.process import connect_to_parent

_OWN_PROCESS = os.getpid()


def answer_parent(answer: Callable[[Message], Message]) -> None:
    """Returns when the parent closes the channel."""
    channel = Channel(connect_to_parent())
    while answer_next(channel, answer):
        pass


def answer_next(channel: Channel, answer: Callable[[Message], Message]) -> bool:
    """Answers one call of a parent that waits for each reply. Gives False if the parent has gone instead."""
    try:
        while not (received := channel.receive_some()):
            pass
    except (EOFError, ConnectionError):
        return False
    origin, message = received.pop()
    reply = answer(message)
    exit_if_forked()
    # The request is dropped first, so that this reply can tell the parent that its memory is free.
    del message
    channel.send(origin.call, reply)
    return True


def is_forked() -> bool:
    return os.getpid() != _OWN_PROCESS


def exit_if_forked() -> None:
    """A fork of a handler that returns or raises must neither reply nor take the next call."""
    if is_forked():
        os._exit(1)
