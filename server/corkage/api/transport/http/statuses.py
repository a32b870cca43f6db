"""The HTTP status of each domain error."""

import logging

import orjson

from corkage import errors
from corkage.telemetry.counters import count_if_refusal

log = logging.getLogger(__name__)

_STATUSES: dict[type, int] = {
    errors.NoBranches: 204,
    errors.InvalidRequest: 400,
    # Only a call that asks for a load sees these.
    errors.LoadError: 400,
    errors.ConfigError: 412,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    # As in OVMS, whose clients poll for a model until the 404 ends.
    errors.NotLoaded: 404,
    errors.TooSlow: 408,
    errors.TooLarge: 413,
    errors.InferenceFailed: 500,
    errors.Overloaded: 503,
}


def status_and_text(error: Exception) -> tuple[int, str]:
    count_if_refusal(error)
    for kind in type(error).__mro__:
        if kind in _STATUSES:
            return _STATUSES[kind], str(error)
    log.error("A REST call failed unexpectedly", exc_info=error)
    return 500, f"Internal error - {type(error).__name__}; the server's log has the details"


def error_body(text: str, **more: object) -> bytes:
    # A file name or a handler's message may hold lone surrogates, which JSON cannot.
    return orjson.dumps({"error": text.encode(errors="backslashreplace").decode(), **more})
