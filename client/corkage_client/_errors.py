"""What a call can raise. The text is the server's own, where it gave one."""

import re


class Error(Exception):
    """The base of all errors.

    `status` is the HTTP status or the name of the gRPC code, and `code` is Corkage's own code for the error, such as
    `queue_full`. Each is None unless the server sent it.
    """

    def __init__(self, message: str, status: int | str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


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


# Triton and OVMS send no code, so only for such servers is one read from the text.
_CODES_BY_WORDING = {
    re.compile(r"Exceeds maximum queue size"): "queue_full",
    re.compile(r".{0,43}is not loaded yet"): "not_loaded",
}


def code_of(error: Error) -> str | None:
    return error.code or next((code for words, code in _CODES_BY_WORDING.items() if words.match(str(error))), None)
