"""One HTTP request and its reply, as a route sees them."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVarTuple

from starlette.requests import ClientDisconnect

from corkage.api.transport.auth import ApiKey
from corkage.api.transport.exchange import Exchange
from corkage.api.transport.messages import WINDOW_BITS, Body, Pieces, SizeLimit, decompress, slices
from corkage.errors import CorkageError, InvalidRequest, short_repr
from corkage.telemetry.calls import work_for
from corkage.tensors.sizes import aligned_buffer

Headers = list[tuple[bytes, bytes]]
Arguments = TypeVarTuple("Arguments")

JSON = (b"content-type", b"application/json")
# A reply that has no field for the version that answered has this header.
MODEL_VERSION = "corkage-model-version"
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    # nginx would otherwise hold the events back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]


class HttpResponse(NamedTuple):
    status: int
    headers: Headers
    body: Pieces

    def framed_headers(self) -> Headers:
        if self.status == 204:
            return self.headers
        return [(b"content-length", b"%d" % sum(map(len, self.body))), *self.headers]


class Destination(NamedTuple):
    """What follows from a request's method, URL, host and origin. A connection keeps it until those change."""

    method: str
    # Paths are matched before they are decoded, so that a name may hold `%2F` followed by any word.
    path: str
    query: bytes
    # It is given the exchange and then the arguments, and sees to it that the request is answered.
    handler: Callable[..., None]
    arguments: tuple[object, ...]
    key: ApiKey | None
    # Every reply has these.
    headers: Headers
    error_response: Callable[[CorkageError, str], HttpResponse]


class HttpExchange(Exchange):
    """Reads a request's body within its limits, and sends the reply. The connection supplies the abstract methods."""

    destination: Destination
    headers: dict[bytes, bytes]

    @abstractmethod
    async def next_chunk(self) -> tuple[bytes, bool]:
        """More of the body, and whether still more will follow. Raises ClientDisconnect."""

    @abstractmethod
    async def send(self, message: Any) -> None:
        """As in ASGI."""

    @abstractmethod
    def write_at_once(self, status: int, headers: Headers, body: Pieces) -> bool:
        """Sends a whole reply if that needs no waiting."""

    @abstractmethod
    def start_task(self, work: Any) -> None:
        """For a coroutine that a stopping server has to wait for."""

    def begin(self, client: str) -> None:
        destination = self.destination
        if observer := self.admission.observer:
            self.record = observer.begin(client, destination.method, destination.path, self.headers)
        try:
            if destination.key:
                destination.key.check(self.headers.get(b"authorization", b""))
            destination.handler(self, *destination.arguments)
        except Exception as error:
            # The reply starts the connection's next request, so it must not be sent from within this call.
            self.run(HttpExchange.respond, self._response_to(error))

    def run(
        self,
        work: Callable[["HttpExchange", *Arguments], Awaitable[None]],
        *arguments: *Arguments,
        to_its_end: bool = False,
    ) -> None:
        """Answers the request in a task. That is cancelled if the client leaves, unless it has to run `to_its_end`."""

        async def answer() -> None:
            if self.record:
                work_for([self.record])
            if not to_its_end and (task := asyncio.current_task()):
                self.on_leave = task.cancel
            try:
                if to_its_end or not self.disconnected:
                    await self._answer(work, *arguments)
            except asyncio.CancelledError:
                # The task would keep this error, and with it all that the work held.
                pass
            finally:
                self.on_leave = None
                self._close()

        self.start_task(answer())

    async def _answer(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            return await work(self, *arguments)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = self._response_to(error)
        return await self.respond(response)

    async def read(self, limit: SizeLimit, align_at: int = 0) -> Body:
        """The body, decompressed. Where it has to be assembled, the byte at `align_at` is aligned."""
        body: Body
        limit.check(length := content_length(self.headers))
        # Only what has really come is held against others, so that a false length blocks nobody.
        self.memory.check(length)
        body, has_more = await self._charged_chunk(limit, 0)
        if has_more:
            # Pages that nothing has been written to cost no memory, so a false length holds none.
            whole = aligned_buffer(length, align_at).data if length else bytearray()
            whole[: (filled := len(body))] = body
            while has_more:
                chunk, has_more = await self._charged_chunk(limit, filled)
                whole[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
            body = whole
        coding = self.headers.get(b"content-encoding", b"identity").lower()
        if coding == b"identity":
            return body
        if coding not in WINDOW_BITS:
            actual = short_repr(coding.decode("latin-1"))
            raise InvalidRequest(f"Invalid Content-Encoding - Expected: gzip or deflate; Actual: {actual}")
        return await decompress(body, coding, limit, self.memory, align_at)

    async def _charged_chunk(self, limit: SizeLimit, filled: int) -> tuple[bytes, bool]:
        chunk, has_more = await self.next_chunk()
        limit.check(filled + len(chunk))
        self.memory.take(len(chunk))
        return chunk, has_more

    def respond_soon(self, status: int, headers: Headers, body: Pieces) -> None:
        """For a handler that has no task. Most replies need none."""
        if self.write_at_once(status, headers, body):
            self._close()
        else:
            self.memory.add(sum(map(len, body)))
            self.run(HttpExchange._send_in_slices, HttpResponse(status, headers, body))

    def fail(self, error: Exception) -> None:
        if self.disconnected:
            self._close()
        else:
            self.respond_soon(*self._response_to(error))

    async def respond(self, response: HttpResponse) -> None:
        if not self.write_at_once(*response):
            self.memory.add(sum(map(len, response.body)))
            await self._send_in_slices(response)

    async def _send_in_slices(self, response: HttpResponse) -> None:
        await self.start(response.status, response.framed_headers())
        await self.write(response.body)
        await self.end()

    async def start(self, status: int, headers: Headers) -> None:
        if self.record:
            self.record.status = status
        await self.send(
            {"type": "http.response.start", "status": status, "headers": headers + self.destination.headers}
        )

    async def write(self, pieces: Pieces) -> None:
        for part in slices(pieces):
            await self.send({"type": "http.response.body", "body": part, "more_body": True})

    async def end(self) -> None:
        await self.send({"type": "http.response.body"})

    def _response_to(self, error: Exception) -> HttpResponse:
        return self.destination.error_response(self.admission.failure(error), self.destination.path)

    def _close(self) -> None:
        self.memory.close()
        if self.record and self.admission.observer:
            self.admission.observer.end(self.record)


def content_length(headers: dict[bytes, bytes]) -> int:
    # The parser has checked it, but allows more leading zeros than `int` does.
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
