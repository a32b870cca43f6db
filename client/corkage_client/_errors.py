"""What a call can raise. The text is the server's own, where it gave one."""


class Error(Exception):
    """The base of all. `status` is the HTTP status or the name of the gRPC code, if the server sent one."""

    def __init__(self, message: str, status: int | str | None = None) -> None:
        super().__init__(message)
        self.status = status


class InvalidRequest(Error):
    """The inputs do not suit the model, or are too large."""


class Forbidden(Error):
    """The API key is missing or wrong, or the server does not allow the call."""


class NotFound(Error):
    """The server has no such model, version or call."""


class NoContent(Error):
    """A pipeline had nothing to demultiply, as when a detector finds nothing."""


class Unavailable(Error):
    """The server cannot answer now: it is overloaded, the model is not loaded, or the connection was lost."""


class ConnectionFailed(Unavailable):
    """No connection could be made, so nothing was sent."""


class Timeout(Error, TimeoutError):
    """No answer came in time."""


class ServerFailure(Error):
    """The model or the server failed, or the answer makes no sense."""


_BY_STATUS: dict[int | str, type[Error]] = {
    **dict.fromkeys(
        [400, 412, 413, 422, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"], InvalidRequest
    ),
    **dict.fromkeys([401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"], Forbidden),
    **dict.fromkeys([404, 405, 501, "NOT_FOUND", "UNIMPLEMENTED"], NotFound),
    **dict.fromkeys([204, "ABORTED"], NoContent),
    **dict.fromkeys([429, 502, 503, "UNAVAILABLE", "CANCELLED"], Unavailable),
    **dict.fromkeys([408, 504, "DEADLINE_EXCEEDED"], Timeout),
}


def error_for(status: int | str, message: str) -> Error:
    # Over REST a model that is still loading is a 404, and over gRPC it is UNAVAILABLE.
    if status == 404 and "is not loaded yet" in message[:60]:
        return Unavailable(message, status)
    return _BY_STATUS.get(status, ServerFailure)(message, status)
