"""Streamed answers over REST, as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.types import Send

from corkage.api.kserve.json_response import encode_response
from corkage.api.transport.http.statuses import error_body, status_and_text
from corkage.servables.interface import InferResponse

_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    # nginx would otherwise hold the events back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]


async def send_events(responses: AsyncGenerator[InferResponse, None], send: Send) -> None:
    """Raises if the first response fails, since a status can still be sent then. A later failure is an event."""

    async def send_event(event: bytes) -> None:
        await send({"type": "http.response.body", "body": event + b"\n\n", "more_body": True})

    async with aclosing(responses):
        first = encode_response(await anext(responses), None).json
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send_event(b"data: " + first)
        try:
            async for response in responses:
                await send_event(b"data: " + encode_response(response, None).json)
        except Exception as error:
            status, text = status_and_text(error)
            await send_event(b"event: error\ndata: " + error_body(text, status=status))
    await send({"type": "http.response.body"})
