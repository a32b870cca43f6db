"""The HTTP status of each domain error."""

from collections.abc import Mapping

import orjson

from corkage import errors
from corkage.api.transport.http.exchange import JSON, HttpResponse
from corkage_client.wire.error_codes import ERROR_CODE

_STATUSES: dict[type, int] = {
    errors.CorkageError: 500,
    errors.NoBranches: 204,
    errors.InvalidRequest: 400,
    # Only a call that asks for a load sees these.
    errors.LoadError: 400,
    errors.ConfigError: 412,
    errors.Unauthenticated: 401,
    errors.NotAllowed: 403,
    errors.NotKnown: 404,
    # This is as in OVMS, whose clients poll for a model until the 404 ends.
    errors.NotLoaded: 404,
    errors.TooSlow: 408,
    errors.TooLarge: 413,
    errors.Overloaded: 503,
}


class HttpError(errors.CorkageError):
    """An error whose status only HTTP has, or differs from the table's."""

    def __init__(self, status: int, code: str, text: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(text)
        self.status, self.code, self.headers = status, code, headers


def error_response(error: errors.CorkageError) -> HttpResponse:
    return response_to(error, status_of(error), _json(error))


def response_to(error: errors.CorkageError, status: int, body: bytes) -> HttpResponse:
    own = error.headers if isinstance(error, HttpError) else {}
    named = {ERROR_CODE: error.code, **own, **({"www-authenticate": "Bearer"} if status == 401 else {})}
    headers = [(name.lower().encode(), value.encode()) for name, value in named.items()]
    return HttpResponse(status, headers, []) if status == 204 else HttpResponse(status, [JSON, *headers], [body])


def error_event(error: errors.CorkageError) -> bytes:
    """The error as a server-sent event."""
    return b"event: error\ndata: %b\n\n" % _json(error, status=status_of(error), code=error.code)


def status_of(error: errors.CorkageError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def _json(error: Exception, **more: object) -> bytes:
    return orjson.dumps({"error": str(error), **more})
