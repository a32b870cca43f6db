"""The ASGI application. Every HTTP call gets its key checked, its reservation and its error reply here."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.api.transport.http.cors import warn_of_refused_origin
from corkage.api.transport.http.exchange import HttpExchange, HttpResponse
from corkage.api.transport.http.statuses import HttpError, error_response
from corkage.api.transport.http.uvicorn_server import CANCEL_ON_DISCONNECT
from corkage.errors import UnknownMethod

# Routes that FastAPI serves find their exchange in the ASGI scope under this key.
EXCHANGE = "corkage.exchange"


class Route(NamedTuple):
    """A POST route that bypasses FastAPI, whose routing and validation would cost more than a small inference."""

    path: re.Pattern[str]
    # It gets the exchange and the path's groups, and sends the reply.
    handler: Callable[..., Awaitable[None]]
    # Otherwise it runs to its end, as all of FastAPI's routes do, so that a reload is never left half done.
    cancel_on_disconnect: bool


class Router:
    """Gives a request to the first route that matches its path, or else to `fallback`."""

    def __init__(
        self, routes: Sequence[Route], fallback: ASGIApp, admission: Admission, open_paths: re.Pattern[str]
    ) -> None:
        self._routes, self._fallback, self._admission, self._open_paths = routes, fallback, admission, open_paths
        self._warn_of_origin_once = cache(warn_of_refused_origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self._admission)
        with exchange.memory, suppress(ClientDisconnect, asyncio.CancelledError):
            try:
                await self._dispatch(exchange, scope, receive)
                return
            except ClientDisconnect:
                raise
            except Exception as error:
                self._admission.resources.count_refusal(error)
                response = error_response(error)
            await exchange.respond(response)

    async def _dispatch(self, exchange: HttpExchange, scope: Scope, receive: Receive) -> None:
        # Paths are matched before they are decoded, so that a name may hold `%2F` followed by any word.
        path = scope["raw_path"].decode("latin-1").removesuffix("/") or "/"
        if (key := self._admission.key) and not self._open_paths.fullmatch(path):
            key.check(exchange.headers.get(b"authorization", b""))
        if scope["method"] == "OPTIONS" and b"origin" in exchange.headers:
            self._warn_of_origin_once()
            raise HttpError(405, UnknownMethod.code, "Unsupported method - see --allowed_origins")
        for route in self._routes:
            if match := route.path.fullmatch(path):
                if scope["method"] != "POST":
                    raise HttpError(405, UnknownMethod.code, "Unsupported method - Expected: POST", {"allow": "POST"})
                if route.cancel_on_disconnect:
                    scope[CANCEL_ON_DISCONNECT] = asyncio.current_task()
                return await route.handler(exchange, *map(unquote, match.groups("")))
        response = await _whole_response(self._fallback, {**scope, "path": path, EXCHANGE: exchange}, receive)
        exchange.memory.add(sum(map(len, response.body)))
        return await exchange.respond(response)


async def _whole_response(app: ASGIApp, scope: Scope, receive: Receive) -> HttpResponse:
    """Holds the reply back, so that it is charged, and so that an error which the app raises can still replace it."""
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    await app(scope, receive, keep)
    headers = [header for header in messages[0]["headers"] if header[0] != b"content-length"]
    return HttpResponse(messages[0]["status"], headers, [message["body"] for message in messages[1:]])
