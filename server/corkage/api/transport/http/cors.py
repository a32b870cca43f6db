"""Which web pages may call the server."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from corkage.api.transport.admission import Admission


class Cors(CORSMiddleware):
    """It has to wrap the key's check, since a browser's preflight carries no key, and a page must see its 401."""

    def __init__(self, app: ASGIApp, admission: Admission, exposed_headers: Sequence[str]) -> None:
        settings, self._origins = admission.settings, admission.origins
        super().__init__(
            app,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=exposed_headers,
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(request_headers["origin"]):
            self._origins.warn_of_refusal()
        return super().preflight_response(request_headers)
