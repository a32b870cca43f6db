"""The program of a handler's process."""

import asyncio
import inspect
import os
import socket
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any

from corkage.errors import InferenceFailed, InvalidRequest, Overloaded
from corkage.runtime.async_channel import answer_concurrently
from corkage.runtime.channel import Channel, Message
from corkage.runtime.child_side import answer_next, exit_if_forked
from corkage.runtime.process import connect_to_parent, keep_freed_memory
from corkage.servables.python import protocol
from corkage.servables.python.file_journal import FileJournal
from corkage.servables.python.handler import ContractError, Handler, find_handler_class
from corkage.servables.python.models import AsyncModels, Models
from corkage.tensors.tensor import Tensor
from corkage_client import Unavailable

_FINISHED = Message((protocol.FINISHED,))


class Host:
    """Starts the user's handler. Unless that is async, it goes on to run the server's commands, one at a time.

    Each command of the protocol is the method of its name.
    """

    handler: Handler
    models: Models | AsyncModels | None = None
    is_async = False

    def __init__(self) -> None:
        self._generators: dict[int, Iterator[Any]] = {}
        self._generator_ids = count()

    def answer(self, message: Message) -> Message:
        command, *arguments = message.content
        try:
            reply: Message = getattr(self, command)(message.tensors, *arguments)
            return reply
        except Exception as error:
            return _failure(error, self.models)

    def start(
        self,
        _: object,
        descriptor: int,
        path: str,
        sources: dict[str, bytes],
        kwargs: dict[str, Any],
        journal: str | None,
    ) -> Message:
        to_models = socket.socket(fileno=descriptor)
        to_models.set_inheritable(False)
        # By the time a process is replaced, a cleaner of old temporary files may have removed the journal.
        is_watched = journal and os.path.exists(journal)
        with FileJournal(str(journal), os.path.dirname(path)).starting() if is_watched else nullcontext():
            self.handler = Handler(find_handler_class(path, sources), kwargs)
        self.is_async = self.handler.is_async
        if self.handler.traits["takes_models"]:
            self.models = AsyncModels(to_models) if self.is_async else Models(to_models)
        else:
            to_models.close()
        return Message((protocol.STARTED, self.handler.traits))

    def execute(self, inputs: list[Tensor], parameters: dict[str, Any]) -> Message:
        result = self.handler.settled(self.handler.execute(inputs, parameters, self.models))
        if not isinstance(result, Iterator):
            return Message((protocol.OUTPUTS,), self.handler.outputs_of(result))
        self._generators[generator_id := next(self._generator_ids)] = result
        return Message((protocol.GENERATOR, generator_id))

    def next(self, _: object, generator_id: int) -> Message:
        try:
            return Message((protocol.OUTPUTS,), self.handler.outputs_of(next(self._generators[generator_id])))
        except StopIteration:
            del self._generators[generator_id]
            return _FINISHED

    def abandon(self, _: object, generator_id: int) -> Message:
        if close := getattr(self._generators.pop(generator_id, None), "close", None):
            close()
        return _FINISHED

    def finalize(self, _: object) -> Message:
        self.handler.settled(self.handler.finalize())
        return _FINISHED


class AsyncHost:
    """Runs the same commands on an async handler, many at once."""

    def __init__(self, handler: Handler, models: object) -> None:
        self._handler, self._models = handler, models
        # Each has a lock, since a generator cannot be closed in the middle of a step.
        self._generators: dict[int, tuple[AsyncIterator[Any], asyncio.Lock]] = {}
        self._generator_ids = count()

    async def answer(self, message: Message) -> Message:
        command, *arguments = message.content
        try:
            reply: Message = await getattr(self, command)(message.tensors, *arguments)
        # A task that the handler awaits may have been cancelled, and the caller needs a reply all the same.
        except (Exception, asyncio.CancelledError) as error:
            reply = _failure(error, self._models)
        exit_if_forked()
        return reply

    async def execute(self, inputs: list[Tensor], parameters: dict[str, Any]) -> Message:
        result = await _awaited(self._handler.execute(inputs, parameters, self._models))
        if not isinstance(result, AsyncIterator):
            return Message((protocol.OUTPUTS,), self._handler.outputs_of(result))
        self._generators[generator_id := next(self._generator_ids)] = result, asyncio.Lock()
        return Message((protocol.GENERATOR, generator_id))

    async def next(self, _: object, generator_id: int) -> Message:
        generator, stepping = self._generators[generator_id]
        try:
            async with stepping:
                return Message((protocol.OUTPUTS,), self._handler.outputs_of(await anext(generator)))
        except StopAsyncIteration:
            return _FINISHED

    async def abandon(self, _: object, generator_id: int) -> Message:
        generator, stepping = self._generators.pop(generator_id)
        if close := getattr(generator, "aclose", None):
            async with stepping:
                await close()
        return _FINISHED

    async def finalize(self, _: object) -> Message:
        await _awaited(self._handler.finalize())
        return _FINISHED


async def _awaited(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


def _failure(error: BaseException, models: object) -> Message:
    if isinstance(error, InvalidRequest):
        return Message((protocol.FAILED, InvalidRequest.code, str(error), ""))
    if isinstance(error, ContractError):
        return Message((protocol.FAILED, InferenceFailed.code, str(error), ""))
    if models and isinstance(error, Unavailable):
        return Message((protocol.FAILED, Overloaded.code, str(error), ""))
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Message((protocol.FAILED, InferenceFailed.code, text, traceback.format_exc()))


def main() -> None:
    keep_freed_memory()
    channel, host = Channel(connect_to_parent()), Host()
    while answer_next(channel, host.answer):
        if host.is_async:
            host.handler.runner.run(answer_concurrently(channel, AsyncHost(host.handler, host.models).answer))
            return
