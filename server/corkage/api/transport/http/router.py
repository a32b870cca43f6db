"""The ASGI application. Every HTTP call gets its key checked, its reservation and its error reply here."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.api.transport.http.exchange import AsgiExchange, HttpExchange, HttpResponse
from corkage.api.transport.http.statuses import HttpError, error_response
from corkage.errors import CorkageError, InvalidRequest, NotAllowed, UnknownMethod, short_repr

# Routes that FastAPI serves find their exchange in the ASGI scope under this key.
EXCHANGE = "corkage.exchange"
_HOST = re.compile(rb"[^\s/?#@\\]*")


class Route(NamedTuple):
    """A POST route that bypasses FastAPI, whose routing and validation would cost more than a small inference."""

    path: re.Pattern[str]
    # It gets the exchange and the path's groups, and sends the reply.
    handler: Callable[..., Awaitable[None]]
    # Otherwise it runs to its end, as all of FastAPI's routes do, so that a reload is never left half done.
    cancel_on_disconnect: bool
    # The handler of a streaming route always gets an AsgiExchange.
    is_streaming: bool = False
    needs_openai_key: bool = False


# This is a route with the groups of the path that it matched.
Match = tuple[Route, tuple[str, ...]]


class Router:
    """Gives a request to the first route that matches its path, or else to `fallback`."""

    def __init__(
        self,
        routes: Sequence[Route],
        fallback: ASGIApp,
        admission: Admission,
        open_paths: re.Pattern[str],
        error_for_path: Callable[[CorkageError, str], HttpResponse] = lambda error, _: error_response(error),
    ) -> None:
        self._error_for_path = error_for_path
        self._routes, self._fallback, self._admission, self._open_paths = routes, fallback, admission, open_paths
        # Clients send the same few values again and again.
        self.answers_to = lru_cache(maxsize=64)(self._answers_to)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = AsgiExchange(scope, receive, send, self._admission)
        try:
            self._check_host(scope)
            if b"origin" in exchange.headers:
                self._check_origin(exchange)
        except CorkageError as error:
            await exchange.respond(self._error_for_path(error, exchange.path))
        else:
            await self.answer(exchange, self.match(exchange.path))

    def _answers_to(self, host: bytes) -> bool:
        names = self._admission.own_names
        return bool(_HOST.fullmatch(host)) and (names is None or host.decode("latin-1") in names)

    def _check_host(self, scope: Scope) -> None:
        hosts = [value for name, value in scope["headers"] if name == b"host"]
        if self.answers_to(hosts[0]) if len(hosts) == 1 else not hosts and scope["http_version"] == "1.0":
            return
        actual = [each.decode("latin-1") for each in hosts]
        if len(hosts) == 1 and _HOST.fullmatch(hosts[0]):
            raise NotAllowed(
                f"The server does not answer to this name - {short_repr(actual[0])}; call it as localhost, "
                "or add the name to --allowed_hosts"
            )
        # RFC 9112 requires this check, so that no proxy in front can take a request for another host's.
        expected = "one Host header, with a name and maybe a port"
        raise InvalidRequest(f"Invalid HTTP request - Expected: {expected}; Actual: {short_repr(actual)}")

    def _check_origin(self, exchange: HttpExchange) -> None:
        """A browser adds a client certificate to any page's request, but never a key."""
        if self._admission.key or exchange.method != "POST":
            return
        origin, host = exchange.headers[b"origin"], exchange.headers.get(b"host")
        # Behind a proxy that rewrites the Host, only the browser can tell that the page is the console.
        if origin.partition(b"://")[2] != host and exchange.headers.get(b"sec-fetch-site") != b"same-origin":
            self._admission.origins.check(origin.decode("latin-1"))

    def match(self, path: str) -> Match | None:
        for route in self._routes:
            if match := route.path.fullmatch(path):
                return route, tuple(map(unquote, match.groups(""))) if "%" in path else match.groups("")
        return None

    async def answer(self, exchange: HttpExchange, match: Match | None) -> None:
        try:
            try:
                if (key := self._admission.key) and not self._open_paths.fullmatch(exchange.path):
                    key.check(exchange.headers.get(b"authorization", b""))
                if not match or exchange.method != "POST":
                    return await self._answer_other(exchange, match)
                route, groups = match
                if route.needs_openai_key and (key := self._admission.openai_key):
                    key.check(exchange.headers.get(b"authorization", b""))
                if route.cancel_on_disconnect:
                    exchange.cancel_on_disconnect()
                return await route.handler(exchange, *groups)
            except ClientDisconnect:
                return None
            except Exception as error:
                response = self._error_for_path(self._admission.failure(error), exchange.path)
            await exchange.respond(response)
        except asyncio.CancelledError:
            # The client has left, which uvicorn would log as a failure of the application.
            pass
        finally:
            exchange.memory.close()

    async def _answer_other(self, exchange: HttpExchange, match: Match | None) -> None:
        assert isinstance(exchange, AsgiExchange)
        if exchange.method == "OPTIONS" and b"origin" in exchange.headers:
            self._admission.origins.warn_of_refusal()
            raise HttpError(405, UnknownMethod.code, "Unsupported method - see --allowed_origins")
        if match:
            raise HttpError(405, UnknownMethod.code, "Unsupported method - Expected: POST", {"allow": "POST"})
        # HEAD is answered as GET is, and uvicorn leaves the body out.
        method = "GET" if exchange.method == "HEAD" else exchange.method
        scope = {**exchange.scope, "method": method, "path": exchange.path, EXCHANGE: exchange}
        response = await _whole_response(self._fallback, scope, exchange.receive)
        exchange.memory.add(sum(map(len, response.body)))
        await exchange.respond(response)


async def _whole_response(app: ASGIApp, scope: Scope, receive: Receive) -> HttpResponse:
    """Holds the reply back, so that it is charged, and so that an error which the app raises can still replace it."""
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    await app(scope, receive, keep)
    headers = [header for header in messages[0]["headers"] if header[0] != b"content-length"]
    return HttpResponse(messages[0]["status"], headers, [message["body"] for message in messages[1:]])
