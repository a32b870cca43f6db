"""The gRPC status of each domain error."""

from enum import IntEnum

from corkage import errors
from corkage_client.wire.error_codes import ERROR_CODE


class StatusCode(IntEnum):
    """grpcio has these too, but importing it takes 9 MB that a server on h2corn does not need."""

    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_CODES: dict[type, StatusCode] = {
    errors.CorkageError: StatusCode.INTERNAL,
    errors.NoBranches: StatusCode.ABORTED,
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    # Only a call that asks for a load sees these.
    errors.LoadError: StatusCode.INVALID_ARGUMENT,
    errors.ConfigError: StatusCode.FAILED_PRECONDITION,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.NotAllowed: StatusCode.PERMISSION_DENIED,
    errors.NotKnown: StatusCode.NOT_FOUND,
    errors.NotLoaded: StatusCode.UNAVAILABLE,
    errors.TooSlow: StatusCode.DEADLINE_EXCEEDED,
    errors.DeadlinePassed: StatusCode.DEADLINE_EXCEEDED,
    errors.UnknownMethod: StatusCode.UNIMPLEMENTED,
    errors.UnknownEncoding: StatusCode.UNIMPLEMENTED,
    errors.TooLarge: StatusCode.RESOURCE_EXHAUSTED,
    errors.Overloaded: StatusCode.UNAVAILABLE,
}
# The text travels percent-encoded in a trailer, and clients drop trailers beyond 8 KiB.
_LONGEST_TEXT_BYTES = 2400


def grpc_status(error: errors.CorkageError) -> tuple[StatusCode, str, tuple[tuple[str, str], ...]]:
    """The status, its text, and the trailers that go with it."""
    status = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    text = str(error).encode()[:_LONGEST_TEXT_BYTES].decode(errors="ignore")
    return status, text, ((ERROR_CODE, error.code),)
