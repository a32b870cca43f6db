"""Sends a whole reply over ASGI."""

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corkage.api.transport.http.statuses import error_body, status_and_text

Pieces = list[bytes | memoryview]
HttpResponse = tuple[int, list[tuple[bytes, bytes]], Pieces]

JSON = (b"content-type", b"application/json")
_JOINED_BYTES = 2**17
_SLICE_BYTES = 2**20


def error_reply(error: Exception) -> HttpResponse:
    status, text = status_and_text(error)
    return (status, [], []) if status == 204 else (status, [JSON], [error_body(text)])


async def send_reply(reply: HttpResponse, send: Send) -> None:
    status, headers, pieces = reply
    length = sum(map(len, pieces))
    await send(
        {"type": "http.response.start", "status": status, "headers": [(b"content-length", b"%d" % length), *headers]}
    )
    if length < _JOINED_BYTES:
        await send({"type": "http.response.body", "body": b"".join(pieces)})
        return
    for piece in pieces:
        # In slices, so that TLS never copies a whole tensor and a slow reader's progress can be seen.
        for start in range(0, len(piece), _SLICE_BYTES):
            part = memoryview(piece)[start : start + _SLICE_BYTES]
            await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})


class SlicedJson(Response):
    """The same, for a route of FastAPI's."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_reply((200, [JSON], [self.body]), send)
