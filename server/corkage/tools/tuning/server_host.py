"""The process in which a trial's server runs. The first message starts it, and an empty one stops it."""

import os
import pickle
from contextlib import ExitStack

from corkage.errors import CorkageError
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child_side import answer_parent
from corkage.runtime.process import freeze_heap, tune_process
from corkage.server import Server


class ServerHost:
    def __init__(self) -> None:
        self._running = ExitStack()

    def answer(self, request: Message) -> Message:
        if not request.content:
            self._running.close()
            return Message(b"")
        try:
            server = self._running.enter_context(Server(**pickle.loads(request.content)))
        except CorkageError as error:
            return Message(pickle.dumps(CorkageError(str(error))))
        freeze_heap()
        return Message(pickle.dumps(server.grpc_url.removeprefix("grpc://")))


if __name__ == "__main__":
    # The command reports for itself, and what a server prints would break up its progress.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    tune_process()
    answer_parent(ServerHost().answer)
