"""One of a Python servable's processes, which is replaced whenever it ends."""

import asyncio
import logging
import socket
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from corkage.config.kind_settings import HandlerSettings
from corkage.errors import CorkageError, InferenceFailed, InvalidRequest, LoadError, Overloaded, UnreadableModel
from corkage.runtime.children.async_channel import answer_concurrently
from corkage.runtime.children.channel import Channel, Message
from corkage.runtime.children.child import Child, ChildEnded, NeverSent
from corkage.runtime.children.supervised import Supervised
from corkage.servables.python import protocol
from corkage.servables.python.cancellation import CancellableCalls
from corkage.servables.python.environment import host_program
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor

log = logging.getLogger(__name__)

START_TIMEOUT_SECONDS = 900
_FINALIZE_TIMEOUT_SECONDS = 10

# This answers what a handler asks of other models.
AnswerQuestion = Callable[[Message], Awaitable[Message]]


class Code(NamedTuple):
    """Everything that a handler's process is started with, so that a replacement runs the same code."""

    path: Path
    # The sources are the text of the handler and of the modules beside it, by absolute path.
    sources: dict[str, bytes]
    # These are passed to the handler's `initialize`.
    kwargs: dict[str, Any]
    # The journal is the file in which the processes record the files that they use.
    journal: str | None

    @property
    def served_file(self) -> Path:
        """The file that its owner knows, which for a library's model is not the handler."""
        model_file = self.kwargs.get("model_file")
        return Path(self.kwargs["base_path"], Path(model_file).name) if model_file else self.path


def handler_kwargs(name: str, path: Path, input_names: list[str], output_names: list[str]) -> dict[str, Any]:
    return {"node_name": name, "input_names": input_names, "output_names": output_names, "base_path": str(path.parent)}


class HandlerInstance:
    """Runs calls in one handler process, and starts a replacement when that process ends."""

    def __init__(self, label: str, code: Code, settings: HandlerSettings, answer_question: AnswerQuestion) -> None:
        self.label, self._code, self._timeout = label, code, settings.timeout_seconds
        self._program, self._answer_question = host_program(settings.python), answer_question
        self._process, self._closed = Supervised(label, self._start), False
        self.traits: dict[str, Any] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._call_numbers = count()
        self.executions = self.generations = 0

    async def start(self) -> None:
        """Raises LoadError, whose `details` are the traceback. Afterwards `traits` has what the handler declares."""
        await self._process.keep_running()

    async def _start(self) -> Child:
        (path, *arguments), title = self._code, self._code.served_file.name
        for_questions, theirs = socket.socketpair()
        with theirs:
            start = Message((protocol.START, theirs.fileno(), str(path), *arguments))
            try:
                child = Child(self._program, theirs.fileno())
            except OSError as error:
                for_questions.close()
                raise LoadError(f"cannot run {self._program.python}: {error.strerror}") from None
        # The questions belong to no request's trace, whichever request has caused this start.
        questions = answer_concurrently(Channel(for_questions), partial(self._answer, CancellableCalls()))
        answering = asyncio.create_task(questions, context=Context())
        child.ended.add_done_callback(lambda _: answering.cancel())
        try:
            reply = await child.call(start, START_TIMEOUT_SECONDS)
        except ChildEnded as ending:
            raise UnreadableModel(f"{title}: the process {ending} while it started") from None
        if reply.content[0] == protocol.FAILED:
            child.kill("failed to start")
            _, _, text, trace = reply.content
            raise UnreadableModel(f"{title}: {text}", details=trace)
        self.traits = reply.content[1]
        if self.traits["is_async"]:
            child.allow_concurrent_calls()
        if self.traits["takes_models"]:
            answering.add_done_callback(lambda _: child.note_disconnection())
        return child

    async def _answer(self, questions: CancellableCalls, question: Message) -> Message:
        number, *content = question.content
        if content[0] == protocol.CANCEL:
            return questions.cancel(content[1])
        return await questions.run(number, self._answer_question(Message(tuple(content), question.tensors)))

    @property
    def is_ready(self) -> bool:
        return bool(self._process.alive)

    @property
    def restarts(self) -> int:
        return self._process.starts - 1

    async def execute(
        self, inputs: Sequence[Tensor], parameters: Parameters, unwanted: "asyncio.Future[None]"
    ) -> "list[Tensor] | RunningGenerator":
        self.executions += 1
        try:
            reply = None
            while reply is None:
                child = self._process.alive or await self._replacement()
                number = next(self._call_numbers)
                if self.traits["is_async"]:
                    unwanted.add_done_callback(partial(self._cancel, child, number))
                try:
                    reply = await self.call(child, Message((protocol.EXECUTE, dict(parameters), number), inputs))
                except InferenceFailed as failure:
                    # Retry only a call that was never sent, as when a generator's step ended the process first.
                    if not isinstance(failure.__context__, NeverSent):
                        raise
        finally:
            self.executions -= 1
        if reply.content[0] == protocol.CANCELLED:
            raise InferenceFailed("The call was cancelled, since its client has left")
        if reply.content[0] == protocol.GENERATOR:
            return RunningGenerator(self, child, reply.content[1])
        return list(reply.tensors)

    def _cancel(self, child: Child, number: int, _: object) -> None:
        self.in_background(self.call(child, Message((protocol.CANCEL, number))))

    async def call(self, child: Child, message: Message) -> Message:
        try:
            reply = await child.call(message, self._timeout)
        except ChildEnded as ending:
            raise InferenceFailed(f"Python code failed - the process {ending}, and is being replaced") from None
        if reply.content[0] != protocol.FAILED:
            return reply
        _, code, text, trace = reply.content
        if code == InvalidRequest.code:
            raise InvalidRequest(text or "The request was refused")
        if code == Overloaded.code:
            raise Overloaded(f"A model that the Python code calls is unavailable - {text}")
        if trace:
            log.error("%s failed: %s", self.label, trace.rstrip())
        raise InferenceFailed(f"Python code failed - {text}")

    def in_background(self, work: Awaitable[Any]) -> "asyncio.Task[Any]":
        """Runs a call to its end, whether or not anyone still waits for it."""
        task = asyncio.ensure_future(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def end_generation(self, child: Child, generator_id: int) -> None:
        self.generations -= 1
        if child.is_alive and not self._closed:
            self.in_background(self.call(child, Message((protocol.ABANDON, generator_id))))

    async def close(self) -> None:
        self._closed = True
        self._process.stop_replacing()
        if child := self._process.alive:
            with suppress(TimeoutError, CorkageError):
                await asyncio.wait_for(self.call(child, Message((protocol.FINALIZE,))), _FINALIZE_TIMEOUT_SECONDS)
        await self._process.stop()

    async def _replacement(self) -> Child:
        if self._closed:
            raise InferenceFailed("Python code failed - it has been unloaded")
        try:
            return await self._process.running()
        except LoadError as error:
            raise InferenceFailed(f"Python code failed - its process cannot start again: {error}") from None


class RunningGenerator:
    """A generator in a handler's process. It advances only when asked, so other calls run between its steps."""

    def __init__(self, instance: HandlerInstance, child: Child, generator_id: int) -> None:
        self._instance, self._child, self._id = instance, child, generator_id
        instance.generations += 1
        # The finalizer also runs if nobody receives this object, because the caller left while it was being made.
        schedule = asyncio.get_running_loop().call_soon_threadsafe
        self.close = weakref.finalize(self, schedule, instance.end_generation, child, generator_id)
        self.close.atexit = False

    async def next(self) -> list[Tensor] | None:
        step = self._instance.in_background(self._instance.call(self._child, Message((protocol.NEXT, self._id))))
        reply = await asyncio.shield(step)
        return list(reply.tensors) if reply.content[0] == protocol.OUTPUTS else None
