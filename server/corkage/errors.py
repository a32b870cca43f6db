"""What can go wrong, by whose fault. Each protocol maps these to its own codes in one table."""

import difflib
import logging
import re
import reprlib
from collections.abc import Iterable
from typing import Self


class CorkageError(Exception):
    """An expected failure. Its text is whole, as the owner needs it, and `Disclosure` decides what a caller gets."""

    # Programs tell errors apart by this, so a code never changes.
    code = "internal"

    def __str__(self) -> str:
        return without_surrogates(super().__str__())

    def reworded(self, text: str) -> Self:
        """A copy with another text, whatever arguments its class takes."""
        copy = type(self).__new__(type(self), text)
        vars(copy).update(vars(self))
        return copy


class InvalidRequest(CorkageError):
    """The client's mistake. Served Python code raises it to answer 400 or INVALID_ARGUMENT with its text."""

    code = "invalid_request"


class InvalidField(InvalidRequest):
    """One field of a request is at fault, and `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    @classmethod
    def of(cls, field: str, detail: str) -> Self:
        return cls(f"Invalid {field} - {detail}", field)


class TooLong(InvalidField):
    """A text has more tokens than the model takes."""

    code = "context_length_exceeded"


class UnknownRegion(InvalidRequest):
    """The request names a region of shared memory that is not registered."""

    code = "unknown_region"


class UnknownEncoding(InvalidRequest):
    """A gRPC message is compressed in a way that the server cannot undo."""


class TooLarge(CorkageError):
    """The request is past a stated limit."""

    code = "too_large"


class NotKnown(CorkageError):
    """No such model or version."""

    code = "not_found"


class NotLoaded(CorkageError):
    """The model is known, but is loading or failed to load."""

    code = "not_loaded"


class Unauthenticated(CorkageError):
    """The API key is missing or wrong."""

    code = "unauthenticated"


class NotAllowed(CorkageError):
    """The server does not allow this call, or not from this caller."""

    code = "forbidden"


class Overloaded(CorkageError):
    """The request could not be run in time, and may be sent again."""

    code = "overloaded"

    def may_have_run(self) -> Self:
        """Gives up a subclass's code, which would tell clients that nothing ran and that a retry is safe."""
        self.code = Overloaded.code
        return self


class QueueFull(Overloaded):
    """As many requests are waiting as may."""

    code = "queue_full"


class QueueTimeout(Overloaded):
    """The request has waited as long as it said that it would."""

    code = "queue_timeout"


class TooManyBytes(Overloaded):
    """The server holds as many bytes as it may."""

    code = "too_many_bytes"


class TooSlow(CorkageError):
    """The client stalled while it sent the request."""

    code = "too_slow"


class DeadlinePassed(CorkageError):
    """The time that a gRPC client gave its call is up."""

    code = "deadline_passed"


class UnknownMethod(CorkageError):
    """The server has no such route or gRPC method."""

    code = "unknown_method"


class InferenceFailed(CorkageError):
    """The engine or the served code failed on a valid request."""

    code = "inference_failed"


class NoBranches(CorkageError):
    """A demultiplexer had nothing to split, as when a detector finds nothing."""

    code = "no_branches"


class ConfigError(CorkageError):
    """The flags or the config file are wrong."""

    code = "config_error"


class UsageError(ConfigError):
    """The flags are wrong."""


class LoadError(CorkageError):
    """One model cannot be found, read or compiled."""

    code = "load_error"

    def __init__(self, message: str, *, details: str = "") -> None:
        super().__init__(message)
        # The details go only to the log.
        self.details = details

    def detached(self) -> Self:
        """A copy without the traceback, which would keep a half-loaded model in memory."""
        return type(self)(str(self), details=self.details)


class UnreadableModel(LoadError):
    """The model's files are at fault, and not its settings."""


class Declined(LoadError):
    """An engine could load the model but cannot be trusted with it, so the next way to run it is tried."""


# These are what the metrics call each way of turning a request away.
REFUSAL_REASONS: dict[type, str] = {
    QueueFull: "queue_full",
    QueueTimeout: "timeout",
    TooManyBytes: "bytes_in_flight",
    TooLarge: "too_large",
    TooSlow: "slow_sender",
    Unauthenticated: "unauthenticated",
}

# This finds what `handlers_exception` wrote, even in a message that has since been cut.
HANDLERS_EXCEPTION = re.compile(r"«(?P<type>\w+)(?P<text>: [^»]*)»?")

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 120
_SHORT_REPR.maxlevel = 2


def public_error(error: Exception) -> CorkageError:
    """The error as a domain error. An unexpected one is logged, and only its type is told."""
    if isinstance(error, CorkageError):
        return error
    logging.getLogger(__name__).error("A call failed unexpectedly", exc_info=error)
    return CorkageError(f"Internal error - {type(error).__name__}; the server's log has the details")


def handlers_exception(error: BaseException) -> str:
    """Its type and its text, in marks by which they are known in whatever message and process they end up."""
    kind, text = re.sub(r"\W", "_", type(error).__name__), str(error).replace("«", '"').replace("»", '"')
    return f"«{kind}: {text}»" if text else kind


def without_surrogates(text: str) -> str:
    """Escapes lone surrogates, which a file name or a handler's message may hold, and which no protocol can carry."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model or a server cannot steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def short_repr(value: object) -> str:
    """Someone else's value, quoted, escaped and cut to a length that suits a message or a log line."""
    return _SHORT_REPR.repr(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """` (did you mean 'x'?)` if a known word is close, else nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return f" (did you mean {by_lower_case[matches[0]]!r}?)" if matches else ""
