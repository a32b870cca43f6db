"""The program of a handler's process."""

import asyncio
import inspect
import os
import socket
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, nullcontext
from copy import deepcopy
from itertools import count
from typing import Any

from corkage.errors import InferenceFailed, InvalidRequest, Overloaded, handlers_exception
from corkage.runtime.children.async_channel import answer_concurrently
from corkage.runtime.children.channel import Channel, Message
from corkage.runtime.children.child_side import answer_next, exit_if_forked
from corkage.runtime.process import connect_to_parent, keep_freed_memory
from corkage.servables.python import protocol
from corkage.servables.python.cancellation import CancellableCalls
from corkage.servables.python.declarations import ContractError
from corkage.servables.python.file_journal import FileJournal
from corkage.servables.python.handler import Handler, find_handler_class
from corkage.servables.python.models import connect_models
from corkage.tensors.tensor import Tensor
from corkage_client import AsyncClient, Client, Unavailable

_FINISHED = Message((protocol.FINISHED,))


class HandlerHost:
    """Starts the user's handler. Unless that is async, it goes on to run the server's commands, one at a time.

    Each command of the protocol is the method of its name.
    """

    handler: Handler
    models: Client | AsyncClient | None = None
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
            self.models = connect_models(to_models, awaits=self.handler.awaits)
        else:
            to_models.close()
        return Message((protocol.STARTED, self.handler.traits))

    def execute(self, inputs: list[Tensor], parameters: dict[str, Any], _: int) -> Message:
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
        self._calls = CancellableCalls()
        self._generations: dict[int, _AsyncGeneration] = {}
        self._generator_ids = count()

    async def answer(self, message: Message) -> Message:
        command, *arguments = message.content
        reply = await self._guarded(getattr(self, command)(message.tensors, *arguments))
        exit_if_forked()
        return reply

    async def _guarded(self, work: Awaitable[Message]) -> Message:
        try:
            return await work
        except (SystemExit, KeyboardInterrupt):
            raise
        # A cancellation, or a panic in a Rust library, would end only this task and leave its caller waiting.
        except BaseException as error:
            return _failure(error, self._models)

    def _reply_with(self, result: object) -> Message:
        # Other calls run while a reply is being sent, and may fill the same buffer again.
        return Message((protocol.OUTPUTS,), deepcopy(self._handler.outputs_of(result)))

    async def execute(self, inputs: list[Tensor], parameters: dict[str, Any], number: int) -> Message:
        return await self._calls.run(number, self._execute(inputs, parameters))

    async def cancel(self, _: object, number: int) -> Message:
        return self._calls.cancel(number)

    async def _execute(self, inputs: list[Tensor], parameters: dict[str, Any]) -> Message:
        result = await _awaited(self._handler.execute(inputs, parameters, self._models))
        if not isinstance(result, AsyncIterator):
            return self._reply_with(result)
        self._generations[generator_id := next(self._generator_ids)] = generation = _AsyncGeneration()
        generation.task = asyncio.create_task(self._guarded(generation.run(result, self._reply_with)))
        return Message((protocol.GENERATOR, generator_id))

    async def next(self, _: object, generator_id: int) -> Message:
        return await self._generations[generator_id].next()

    async def abandon(self, _: object, generator_id: int) -> Message:
        return await self._generations.pop(generator_id).abandon()

    async def finalize(self, _: object) -> Message:
        await _awaited(self._handler.finalize())
        return _FINISHED


class _AsyncGeneration:
    """Runs all steps of a generator in one task, as its context variables and its timeouts need, each when asked."""

    # It ends with the last reply.
    task: asyncio.Task[Message]

    def __init__(self) -> None:
        self._wanted: asyncio.Queue[asyncio.Future[Message]] = asyncio.Queue()
        self._is_abandoned = False

    async def run(self, generator: AsyncIterator[Any], reply_with: Callable[[object], Message]) -> Message:
        try:
            async with aclosing(generator) if isinstance(generator, AsyncGenerator) else nullcontext():
                step = await self._wanted.get()
                async for result in generator:
                    step.set_result(reply_with(result))
                    step = await self._wanted.get()
        except asyncio.CancelledError:
            if not self._is_abandoned:
                raise
        return _FINISHED

    async def next(self) -> Message:
        step: asyncio.Future[Message] = self.task.get_loop().create_future()
        self._wanted.put_nowait(step)
        await asyncio.wait([step, self.task], return_when=asyncio.FIRST_COMPLETED)
        return (step if step.done() else self.task).result()

    async def abandon(self) -> Message:
        self._is_abandoned = True
        return await self.task if self.task.cancel() else _FINISHED


async def _awaited(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


def _failure(error: BaseException, models: object) -> Message:
    if isinstance(error, InvalidRequest):
        return Message((protocol.FAILED, InvalidRequest.code, str(error), ""))
    if isinstance(error, ContractError):
        return Message((protocol.FAILED, InferenceFailed.code, str(error), ""))
    if models and isinstance(error, Unavailable):
        return Message((protocol.FAILED, Overloaded.code, handlers_exception(error), ""))
    return Message((protocol.FAILED, InferenceFailed.code, handlers_exception(error), traceback.format_exc()))


def main() -> None:
    keep_freed_memory()
    channel, host = Channel(connect_to_parent()), HandlerHost()
    while answer_next(channel, host.answer):
        if host.is_async:
            host.handler.runner.run(answer_concurrently(channel, AsyncHost(host.handler, host.models).answer))
            return
