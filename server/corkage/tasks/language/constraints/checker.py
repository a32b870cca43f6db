"""Has grammars written, and finished answers compared with what was asked for.

A client's schema can make either job take any time or memory. So each job has a process to itself, which is an idle one
or a new fork. A job that is not done at once is begun again among the long ones, for which no brief one waits.
"""

import asyncio
import hashlib
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from corkage.errors import InferenceFailed
from corkage.runtime.children.child import Child
from corkage.runtime.children.frames import frame, read_frame
from corkage.runtime.children.supervised import Supervised

# Both are processor time.
BRIEF_SECONDS, _LONGEST_SECONDS = 0.1, 2
_MOST_BRIEF, _MOST_LONG, _MOST_IDLE = 16, 4, 2
_GRAMMARS_KEPT = 256

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Objection(Exception):
    """What is wrong with a schema, a pattern or an answer."""


def bytes_by_first_byte(tokens: Iterable[bytes]) -> list[int]:
    """What a grammar costs depends on the total length of the model's tokens that begin with each byte."""
    totals = [0] * 256
    for token in filter(None, tokens):
        totals[token[0]] += len(token)
    return totals


class Checker:
    def __init__(self, tokens: Iterable[bytes]) -> None:
        self._token_bytes = bytes_by_first_byte(tokens)
        self._grammars: dict[bytes, str] = {}
        self._host = Supervised("the checker", _start_host)
        self._idle: list[_Connection] = []
        self._places = {BRIEF_SECONDS: asyncio.Semaphore(_MOST_BRIEF), _LONGEST_SECONDS: asyncio.Semaphore(_MOST_LONG)}

    async def grammar(self, job: str, *subject: object, share: float) -> str:
        """`job` names a function of `checks`. Raises Objection."""
        key = hashlib.sha256(frame((job, subject, share))).digest()
        text = self._grammars.pop(key, None) or await self._ask(job, *subject, self._token_bytes, share)
        self._grammars[key] = text
        if len(self._grammars) > _GRAMMARS_KEPT:
            del self._grammars[next(iter(self._grammars))]
        return text

    async def compare(self, kind: str, source: str, text: str) -> None:
        """Raises Objection."""
        await self._ask("compare", kind, source, text)

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
        await self._host.stop()

    async def _ask(self, *job: object) -> Any:
        for seconds, places in self._places.items():
            await places.acquire()
            # A job keeps its place although its client has left, since its process runs on.
            running = asyncio.create_task(self._run(job, seconds))
            running.add_done_callback(partial(_free_place, places))
            if reply := await asyncio.shield(running):
                result, objection = reply
                if objection:
                    raise Objection(objection)
                return result
        raise Objection(f"it takes more than {_LONGEST_SECONDS} s of processor time, or too much memory")

    async def _run(self, job: tuple[object, ...], seconds: float) -> tuple[Any, str | None] | None:
        """None if the job has passed a limit."""
        reader, writer = connection = await self._connection()
        reply = None
        try:
            writer.write(frame((seconds, *job)))
            with suppress(EOFError, OSError):
                reply = await read_frame(reader)
            return reply
        finally:
            if reply and seconds == BRIEF_SECONDS and len(self._idle) < _MOST_IDLE:
                self._idle.append(connection)
            else:
                writer.close()

    async def _connection(self) -> _Connection:
        """Its process is known to have started, so that its end can be blamed on the job."""
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        # The host may have been killed only just now, and the second try then goes to a new one.
        for _ in range(2):
            host = await self._host.running()
            ours, theirs = socket.socketpair()
            with theirs:
                host.hand_over(theirs.fileno())
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            with suppress(EOFError, OSError):
                await read_frame(reader)
                return reader, writer
            writer.close()
            await asyncio.wait([host.ended], timeout=1)
        raise InferenceFailed("Generation failed - no process could be started to check the format")


async def _start_host() -> Child:
    return Child(f"{__name__}_host")


def _free_place(places: asyncio.Semaphore, running: asyncio.Task[Any]) -> None:
    places.release()
    # This marks a failure as seen, in case nobody waits for it any more.
    _ = running.cancelled() or running.exception()
