"""The `models` that a handler gets: the SDK's clients, connected to the server that runs the handler."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NoReturn

from corkage.runtime.children.channel import Channel, Message, tensor_over
from corkage.runtime.children.child_side import is_forked
from corkage.servables.python import protocol
from corkage_client import AsyncClient, Client, InvalidRequest, Outputs, Timeout, Unavailable
from corkage_client.embedded import AsyncEmbeddedClient, EmbeddedClient
from corkage_client.transports import Inference, RoundTrip, error_for, new_outputs
from corkage_client.values import array_from_raw

_GONE = "The server is stopping this handler"


class _Codec:
    def infer(self, inference: Inference, *, binary: bool) -> RoundTrip:
        model, version, inputs, outputs, top_k, parameters, request_id, _ = inference
        tensors = [tensor_over(content, str(name), datatype, shape) for name, datatype, shape, content in inputs]
        wanted = [(str(name), int(top_k or 0)) for name in outputs]
        content = protocol.INFER, str(model), version, wanted, dict(parameters), request_id
        return RoundTrip(Message(content, tensors), _outputs)

    def ask_model(self, question: str, model: str, version: str) -> RoundTrip:
        if question != "metadata":
            self._refuse()
        return RoundTrip(Message((protocol.METADATA, str(model), version)), lambda reply: _content(reply)[0])

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidRequest("A handler's models offer only infer, infer_table, classify, map and model_metadata")

    build_request = register = unregister = stream = _refuse


def _content(reply: Message) -> Any:
    kind, *content = reply.content
    if kind == protocol.REFUSED:
        raise error_for(*content)
    return content


def _outputs(reply: Message) -> Outputs:
    arrays = {each.name: array_from_raw(each.datatype, each.shape, each.row_major_bytes()) for each in reply.tensors}
    return new_outputs(arrays, *_content(reply))


class _Questions:
    """Any thread or task may ask. A thread of its own reads the replies, which come in any order."""

    def __init__(self, connection: socket.socket) -> None:
        self._channel, self._sending, self._numbers = Channel(connection), threading.Lock(), count()
        self._unanswered: dict[int, Future[Message]] = {}
        threading.Thread(target=self._read, name="models", daemon=True).start()

    @contextmanager
    def asking(self, question: Message) -> Iterator[Future[Message]]:
        """A question that is still open at the end is given up, as when a client leaves."""
        number, reply = self._ask(question)
        try:
            yield reply
        except TimeoutError:
            raise Timeout("The model did not answer in time") from None
        finally:
            if not reply.done():
                with suppress(Unavailable):
                    self._ask(Message((protocol.CANCEL, number)))

    def _ask(self, question: Message) -> tuple[int, Future[Message]]:
        if is_forked():
            raise InvalidRequest("A process that a handler has forked cannot call models")
        reply: Future[Message] = Future()
        # A running future cannot be cancelled, so it can take its result however the caller has fared.
        reply.set_running_or_notify_cancel()
        with self._sending:
            self._unanswered[number := next(self._numbers)] = reply
            try:
                self._channel.send(number, Message((number, *question.content), question.tensors))
            except ConnectionError:
                raise Unavailable(_GONE) from None
        return number, reply

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._read_some()
        while self._unanswered:
            self._unanswered.popitem()[1].set_exception(Unavailable(_GONE))

    def _read_some(self) -> None:
        """This is a function of its own, so that no variable keeps the last reply's memory during the next wait."""
        for origin, reply in self._channel.receive_some():
            self._unanswered.pop(origin.call).set_result(reply)


class _Transport(_Questions):
    def send(self, request: Message, timeout: float | None) -> Message:
        with self.asking(request) as reply:
            return reply.result(timeout)

    def close(self) -> None:
        """The connection lasts as long as the process."""


class _AsyncTransport(_Questions):
    async def send(self, request: Message, timeout: float | None) -> Message:
        with self.asking(request) as reply:
            return await asyncio.wait_for(asyncio.wrap_future(reply), timeout)

    async def close(self) -> None:
        """The connection lasts as long as the process."""


def connect_models(connection: socket.socket, *, awaits: bool) -> Client | AsyncClient:
    if awaits:
        return AsyncEmbeddedClient(_Codec(), _AsyncTransport(connection))
    return EmbeddedClient(_Codec(), _Transport(connection))
