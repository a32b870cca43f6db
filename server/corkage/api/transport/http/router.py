"""Decides what becomes of an HTTP request: which route gets it, which key it needs, or why it is refused."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp, Message

from corkage.api.transport.admission import Admission
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.http.cors import Cors
from corkage.api.transport.http.exchange import Destination, HttpExchange, HttpResponse
from corkage.api.transport.http.statuses import HttpError, error_response
from corkage.errors import CorkageError, InvalidRequest, NotAllowed, UnknownMethod, short_repr

# Routes that FastAPI serves find their exchange in the ASGI scope under this key.
EXCHANGE = "corkage.exchange"
_HOST = re.compile(rb"[^\s/?#@\\]*")


class Route(NamedTuple):
    """A POST route that bypasses FastAPI, whose routing and validation would cost more than a small inference."""

    path: re.Pattern[str]
    # It gets the exchange and the path's groups, and sees to it that the request is answered.
    handler: Callable[..., None]
    needs_openai_key: bool = False


class Asked(NamedTuple):
    """The parts of a request's head that its destination follows from."""

    method: bytes
    url: bytes
    http_version: str
    hosts: Sequence[bytes]
    origin: bytes | None
    fetch_site: bytes | None
    preflight_method: bytes | None


def in_a_task(handler: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    return lambda exchange, *groups: exchange.run(handler, *groups)


class Router:
    """Gives a request to the first route that matches its path, or else to `fallback`."""

    def __init__(
        self,
        routes: Sequence[Route],
        fallback: ASGIApp,
        admission: Admission,
        open_paths: re.Pattern[str],
        error_for_path: Callable[[CorkageError, str], HttpResponse] = lambda error, _: error_response(error),
        cors: Cors | None = None,
    ) -> None:
        self._error_for_path, self._cors = error_for_path, cors
        self._routes, self._fallback, self._admission, self._open_paths = routes, fallback, admission, open_paths

    def destination(self, asked: Asked) -> Destination:
        url, method = httptools.parse_url(asked.url), asked.method.decode()
        path, origin = url.path.decode("ascii").removesuffix("/") or "/", asked.origin
        handler: Callable[..., None]
        if self._cors and method == "OPTIONS" and origin is not None and asked.preflight_method is not None:
            # A browser's preflight carries no key.
            return Destination(method, path, b"", in_a_task(self._cors.preflight), (), None, [], self._error_for_path)
        try:
            self._check_host(asked)
            self._check_origin(asked)
            handler, arguments, key = self._route(method, path, origin)
        except CorkageError as refusal:
            handler, arguments, key = _refuse, (refusal.with_traceback(None),), None
        headers = self._cors.headers_for(origin) if self._cors else []
        return Destination(method, path, url.query or b"", handler, arguments, key, headers, self._error_for_path)

    def _route(
        self, method: str, path: str, origin: bytes | None
    ) -> tuple[Callable[..., None], tuple[object, ...], ApiKey | None]:
        key = None if self._open_paths.fullmatch(path) else self._admission.key
        if method == "OPTIONS" and origin is not None:
            return self._refuse_preflight, (), key
        for route in self._routes:
            if match := route.path.fullmatch(path):
                if method != "POST":
                    text = "Unsupported method - Expected: POST"
                    return _refuse, (HttpError(405, UnknownMethod.code, text, {"allow": "POST"}),), key
                key = key or (self._admission.openai_key if route.needs_openai_key else None)
                return route.handler, tuple(map(unquote, match.groups(""))), key
        return self._start_fallback, (), key

    def _check_host(self, asked: Asked) -> None:
        hosts, names = [each.decode("latin-1") for each in asked.hosts], self._admission.own_names
        if not hosts and asked.http_version == "1.0":
            return
        if len(hosts) != 1 or not _HOST.fullmatch(asked.hosts[0]):
            # RFC 9112 requires this check, so that no proxy in front can take a request for another host's.
            expected = "one Host header, with a name and maybe a port"
            raise InvalidRequest(f"Invalid HTTP request - Expected: {expected}; Actual: {short_repr(hosts)}")
        if names is not None and hosts[0] not in names:
            raise NotAllowed(
                f"The server does not answer to this name - {short_repr(hosts[0])}; call it as localhost, "
                "or add the name to --allowed_hosts"
            )

    def _check_origin(self, asked: Asked) -> None:
        """A browser adds a client certificate to any page's request, but never a key."""
        if asked.origin is None or self._admission.key or asked.method != b"POST":
            return
        # Behind a proxy that rewrites the Host, only the browser can tell that the page is the console.
        if asked.origin.partition(b"://")[2] not in asked.hosts and asked.fetch_site != b"same-origin":
            self._admission.origins.check(asked.origin.decode("latin-1"))

    def _refuse_preflight(self, _: HttpExchange) -> None:
        self._admission.origins.warn_of_refusal()
        raise HttpError(405, UnknownMethod.code, "Unsupported method - see --allowed_origins")

    def _start_fallback(self, exchange: HttpExchange) -> None:
        # A reload must never be left half done.
        exchange.run(self._answer_by_fallback, to_its_end=True)

    async def _answer_by_fallback(self, exchange: HttpExchange) -> None:
        """Holds the reply back, so that it is charged, and so that an error can still replace it."""
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        async def receive() -> Message:
            body = await exchange.read(self._admission.control_limit)
            return {"type": "http.request", "body": bytes(body)}

        method, path, query, *_ = exchange.destination
        # HEAD is answered as GET is, and uvicorn leaves the body out.
        scope = {"type": "http", "method": "GET" if method == "HEAD" else method, "path": path, "query_string": query}
        await self._fallback({**scope, "headers": list(exchange.headers.items()), EXCHANGE: exchange}, receive, keep)
        headers = [header for header in messages[0]["headers"] if header[0] != b"content-length"]
        await exchange.respond(HttpResponse(messages[0]["status"], headers, [each["body"] for each in messages[1:]]))


def _refuse(_: HttpExchange, refusal: CorkageError) -> None:
    # Raising the same object for each request would lengthen its traceback each time.
    raise refusal.reworded(str(refusal))
