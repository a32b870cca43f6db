"""The connections that the serving processes make to a model's process."""

import re
import select
import socket
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from typing import Any

from corkage.engines.failures import plain_message
from corkage.errors import CorkageError, InferenceFailed
from corkage.runtime.children.frames import frame, receive_frame
from corkage.tasks.genai.messages import Started

# A serving process reads and writes without waiting for any client, so one that takes this long has hung.
_STALLED_SECONDS = 30
# xgrammar starts its messages with the time, and with the place and the condition in its source.
_PREAMBLE = re.compile(r"\[\d\d:\d\d:\d\d\]:? ?|\S+\.(cc|cpp|h|hpp):\d+: ?|Check failed: .*? is false: ")


class Caller:
    """One request's connection. Sending to a caller that has left does nothing."""

    def __init__(self, listener: socket.socket) -> None:
        self.connection, _ = listener.accept()
        self.connection.settimeout(_STALLED_SECONDS)

    def receive(self) -> Any:
        """The request, or None if the caller has left."""
        try:
            request = receive_frame(self.connection)
        except (EOFError, OSError):
            return None
        return None if self.has_left() else request

    def has_left(self) -> bool:
        """Nothing follows a request, so only the connection's end can make it readable."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0))

    def send(self, reply: object) -> None:
        try:
            self.connection.sendall(frame(reply))
        except OSError:
            # No later frame may follow half of this one.
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.connection.close()


class GenerativeEngine(ABC):
    """A loaded pipeline of openvino-genai."""

    traits: dict[str, Any]

    @abstractmethod
    def serve(self, listener: socket.socket) -> str | None:
        """Returns only to have the process replaced: with a reason, or with None if the pipeline may be unsound."""


class SerialEngine(GenerativeEngine):
    """Runs one request at a time. The others wait unaccepted, where the end of this process does not harm them."""

    @abstractmethod
    def answer(self, request: Any, caller: Caller) -> object:
        """The last reply. It raises a CorkageError only if the pipeline is still sound."""

    def serve(self, listener: socket.socket) -> None:
        while True:
            with closing(Caller(listener)) as caller:
                if (request := caller.receive()) is None:
                    continue
                caller.send(Started())
                try:
                    caller.send(self.answer(request, caller))
                except CorkageError as error:
                    caller.send(error)
                except Exception as error:
                    caller.send(generation_failure(error))
                    return


def library_message(error: Exception) -> str:
    return _PREAMBLE.sub("", plain_message(error))


def generation_failure(error: Exception) -> InferenceFailed:
    return InferenceFailed(f"Generation failed - {library_message(error)}")
