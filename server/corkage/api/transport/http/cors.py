"""Which web pages may call the server."""

import logging
from collections.abc import Sequence
from functools import cache

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from corkage.config.server_settings import ServerSettings

log = logging.getLogger(__name__)


def warn_of_refused_origin() -> None:
    """Callers cache this, so that it is logged once and pages cannot fill the log."""
    log.warning("A web page of another origin was refused; to let it call the models, see --allowed_origins")


class Cors(CORSMiddleware):
    """It has to wrap the key's check, since a browser's preflight carries no key, and a page must see its 401."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, exposed_headers: Sequence[str]) -> None:
        super().__init__(
            app,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=exposed_headers,
        )
        self._warn_once = cache(warn_of_refused_origin)

    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(request_headers["origin"]):
            self._warn_once()
        return super().preflight_response(request_headers)
