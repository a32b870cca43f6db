"""The gRPC status of each domain error."""

import logging

from grpc import StatusCode

from corkage import errors
from corkage.telemetry.counters import count_if_refusal

log = logging.getLogger(__name__)

_CODES: dict[type, StatusCode] = {
    errors.NoBranches: StatusCode.ABORTED,
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    # Only a call that asks for a load sees these.
    errors.LoadError: StatusCode.INVALID_ARGUMENT,
    errors.ConfigError: StatusCode.FAILED_PRECONDITION,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.NotLoaded: StatusCode.UNAVAILABLE,
    errors.TooSlow: StatusCode.DEADLINE_EXCEEDED,
    errors.DeadlinePassed: StatusCode.DEADLINE_EXCEEDED,
    errors.UnknownMethod: StatusCode.UNIMPLEMENTED,
    errors.TooLarge: StatusCode.RESOURCE_EXHAUSTED,
    errors.InferenceFailed: StatusCode.INTERNAL,
    errors.Overloaded: StatusCode.UNAVAILABLE,
}
# The text travels percent-encoded in a trailer, and clients drop trailers beyond 8 KiB.
_LONGEST_TEXT_BYTES = 2400


def code_and_text(error: Exception) -> tuple[StatusCode, str]:
    count_if_refusal(error)
    for kind in type(error).__mro__:
        if kind in _CODES:
            text = str(error).encode(errors="backslashreplace")[:_LONGEST_TEXT_BYTES]
            return _CODES[kind], text.decode(errors="ignore")
    log.error("A gRPC call failed unexpectedly", exc_info=error)
    return StatusCode.INTERNAL, f"Internal error - {type(error).__name__}; the server's log has the details"
