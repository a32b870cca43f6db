"""What can go wrong, by whose fault. Each protocol maps these to its own codes in one table."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Self


class CorkageError(Exception):
    """An expected failure, whose text is fit to show to whoever caused it."""


class InvalidRequest(CorkageError):
    """The client's mistake. Served Python code raises it to answer 400 or INVALID_ARGUMENT with its text."""


class TooLarge(CorkageError):
    """The request is past a stated limit."""


class NotFound(CorkageError):
    """No such model or version."""


class NotLoaded(CorkageError):
    """The model is known, but is loading or failed to load."""


class Unauthenticated(CorkageError):
    """The API key is missing or wrong."""


class Forbidden(CorkageError):
    """The server does not allow this call, or not from this caller."""


class Overloaded(CorkageError):
    """The request could not be run in time, and may be sent again."""


class QueueFull(Overloaded):
    """As many requests are waiting as may."""


class QueueTimeout(Overloaded):
    """The request has waited as long as it said that it would."""


class TooManyBytes(Overloaded):
    """The server holds as many bytes of requests as it may."""


class TooSlow(CorkageError):
    """The client stalled while it sent the request."""


class DeadlinePassed(CorkageError):
    """The time that a gRPC client gave its call is up."""


class UnknownMethod(CorkageError):
    """No gRPC service has it."""


class InferenceFailed(CorkageError):
    """The engine or the served code failed on a valid request."""


class NoBranches(CorkageError):
    """A demultiplexer had nothing to split, as when a detector finds nothing."""


class ConfigError(CorkageError):
    """The flags or the config file are wrong."""


class LoadError(CorkageError):
    """One model cannot be found, read or compiled."""

    def __init__(self, message: str, *, details: str = "") -> None:
        super().__init__(message)
        # For the log only.
        self.details = details

    def detached(self) -> Self:
        """A copy without the traceback, which would keep a half-loaded model in memory."""
        return type(self)(str(self), details=self.details)


class UnreadableModel(LoadError):
    """Its files are at fault, and not its settings."""


class Declined(LoadError):
    """An engine could load the model but cannot be trusted with it, and another is there to take over."""


# What the metrics call each way of turning a request away.
REFUSAL_REASONS: dict[type, str] = {
    QueueFull: "queue_full",
    QueueTimeout: "timeout",
    TooManyBytes: "bytes_in_flight",
    TooLarge: "too_large",
    TooSlow: "slow_sender",
    Unauthenticated: "unauthenticated",
}

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 120
_SHORT_REPR.maxlevel = 2


def short_repr(value: object) -> str:
    """Someone else's value, quoted, escaped and cut to a length that suits a message or a log line."""
    return _SHORT_REPR.repr(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """` (did you mean 'x'?)` if a known word is close, else nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return f" (did you mean {by_lower_case[matches[0]]!r}?)" if matches else ""
