"""Which web pages may call the server."""

from collections.abc import Sequence

from starlette import datastructures
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from corkage.api.transport.admission import Admission
from corkage.api.transport.http.exchange import Headers, HttpExchange, HttpResponse


class Cors:
    """Starlette's rules, applied once for a connection and not around each request."""

    def __init__(self, admission: Admission, exposed_headers: Sequence[str]) -> None:
        settings, self._origins = admission.settings, admission.origins
        self._rules = CORSMiddleware(
            Response(),
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=exposed_headers,
        )

    def headers_for(self, origin: bytes | None) -> Headers:
        """Even a refusal has them, since a page must see its 401."""
        rules, headers = self._rules, datastructures.MutableHeaders({"vary": "Origin"})
        if origin is not None:
            headers.update(rules.simple_headers)
            # A browser does not take `*` together with credentials.
            if rules.is_allowed_origin(page := origin.decode("latin-1")) and rules.preflight_explicit_allow_origin:
                headers["access-control-allow-origin"] = page
        return headers.raw

    async def preflight(self, exchange: HttpExchange) -> None:
        asked = datastructures.Headers(raw=list(exchange.headers.items()))
        if not self._rules.is_allowed_origin(asked["origin"]):
            self._origins.warn_of_refusal()
        response = self._rules.preflight_response(asked)
        del response.headers["content-length"]
        await exchange.respond(HttpResponse(response.status_code, response.raw_headers, [response.body]))
