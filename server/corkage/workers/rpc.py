"""Calls in both directions between the supervisor and a worker, any number at once."""

import asyncio
import logging
import socket
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar, cast

from corkage.errors import CorkageError, InferenceFailed, Overloaded
from corkage.runtime.children.frames import frame, read_frame
from corkage.runtime.children.hosts import Proxy

log = logging.getLogger(__name__)


Peer = TypeVar("Peer")


class ChannelClosed(Overloaded):
    def __init__(self, message: str = "A process of the server has ended") -> None:
        super().__init__(message)


class RpcChannel(Generic[Peer]):
    """Each side may call the coroutine methods of the other side's handler, with positional arguments."""

    def __init__(
        self, connection: socket.socket, make_handler: Callable[[Any], object], greeting: object = None
    ) -> None:
        """Each side sends its greeting first, and makes its handler from the other side's."""
        # This has the type of the other side's handler, so mypy checks each call against the real method.
        self.peer = cast(Peer, Proxy(self._call))
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._streams = asyncio.ensure_future(asyncio.open_unix_connection(sock=connection))
        self.closed = asyncio.create_task(self._read(make_handler, greeting))

    async def _call(self, method: str, *arguments: object) -> Any:
        """Cancelling it cancels the other side's work."""
        await asyncio.shield(self._streams)
        if self.closed.done():
            raise ChannelClosed()
        self._awaited[number := next(self._numbers)] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send("call", number, (method, arguments))
            return await answer
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._awaited[number]

    def _send(self, kind: str, number: int, content: object) -> None:
        writer, message = self._streams.result()[1], frame((kind, number, content))
        if not writer.is_closing():
            writer.write(message)

    async def _read(self, make_handler: Callable[[Any], object], greeting: object) -> None:
        reader, writer = await self._streams
        try:
            self._send("greeting", 0, greeting)
            self._handler = make_handler((await read_frame(reader))[2])
            while True:
                self._dispatch(*await read_frame(reader))
        except (EOFError, OSError):
            pass
        finally:
            writer.close()
            for number in self._awaited:
                self._dispatch("error", number, ChannelClosed())

    def _dispatch(self, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            self._answering[number] = asyncio.create_task(self._answer(number, *content))
            self._answering[number].add_done_callback(lambda _: self._answering.pop(number))
        elif kind == "cancel":
            if task := self._answering.get(number):
                task.cancel()
        elif (answer := self._awaited.get(number)) and not answer.done():
            (answer.set_exception if kind == "error" else answer.set_result)(content)

    async def _answer(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            self._send("result", number, await getattr(self._handler, method)(*arguments))
        except CorkageError as error:
            self._send("error", number, error)
        except Exception as error:
            log.exception("A call between the server's processes failed unexpectedly")
            self._send("error", number, InferenceFailed(f"Internal error - {type(error).__name__}; see the log"))
