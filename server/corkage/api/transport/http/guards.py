"""Who may call over REST: holders of the API key, and pages of the allowed origins."""

import logging
from functools import cache

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from corkage.api.kserve.json_codec import HEADER_LENGTH
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.http.statuses import error_body, status_and_text
from corkage.config.server_settings import ServerSettings
from corkage.errors import Unauthenticated

log = logging.getLogger(__name__)

_OPEN_PATHS = (b"/v2/health/live", b"/v2/health/ready", b"")


def guarded(app: ASGIApp, settings: ServerSettings, key: ApiKey | None) -> ASGIApp:
    """A guard that is not asked for adds nothing to a request."""
    if key:
        app = _requiring_key(app, key)
    if settings.allowed_origins:
        # Outermost, since a browser's preflight carries no key, and a page has to be able to read a 401.
        app = _Cors(
            app,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=[HEADER_LENGTH],
        )
    return app


@cache
def note_refused_origin() -> None:
    """Logs once, whatever the origin, so that pages cannot fill the log."""
    log.warning("A web page of another origin was refused; to let it call the models, see --allowed_origins")


class _Cors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(request_headers["origin"]):
            note_refused_origin()
        return super().preflight_response(request_headers)


def _requiring_key(app: ASGIApp, key: ApiKey) -> ASGIApp:
    async def check_then_call(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"].removesuffix(b"/")
        try:
            if path not in _OPEN_PATHS and not path.startswith(b"/console/"):
                key.check(dict(scope["headers"]).get(b"authorization", b""))
        except Unauthenticated as error:
            status, text = status_and_text(error)
            refusal = Response(error_body(text), status, {"www-authenticate": "Bearer"}, "application/json")
            await refusal(scope, receive, send)
        else:
            await app(scope, receive, send)

    return check_then_call
