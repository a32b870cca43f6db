"""The one budget for the bytes that clients make a process hold, from a request's arrival until its reply is sent."""

from typing import Self

from corkage.errors import TooManyBytes


class ByteBudget:
    """Counts what all reservations hold.

    Threads that decode take from it too. It needs no lock, since CPython switches threads only at calls and loops,
    and no update has either.
    """

    __slots__ = ("held", "limit")

    def __init__(self, limit: int) -> None:
        self.held, self.limit = 0, limit


class ByteReservation:
    """The bytes of one request, or of a part of its work. Leaving `with` gives them back.

    A request that is alone always fits, so the budget is never a second limit on one request's size.
    """

    __slots__ = ("_budget", "_is_open", "_request_size", "size")

    def __init__(self, budget: ByteBudget, request_size: list[int] | None = None) -> None:
        self._budget, self._is_open, self.size = budget, True, 0
        # A request and its parts share this list, whose one number is what they hold together.
        self._request_size = request_size or [0]

    @property
    def request_size(self) -> int:
        return self._request_size[0]

    def part(self) -> "ByteReservation":
        """A reservation for bytes that the same request needs only for a while."""
        return ByteReservation(self._budget, self._request_size)

    def check(self, size: int) -> None:
        """Raises TooManyBytes unless this much more would fit now."""
        budget = self._budget
        if budget.held + size > budget.limit and budget.held > (own := self._request_size[0]):
            raise TooManyBytes(
                f"The server is overloaded - it holds {budget.held - own} bytes of requests and replies, and "
                f"{own + size} more would pass {budget.limit} (--max_bytes_in_flight)"
            )

    def take(self, size: int) -> None:
        """For bytes that are yet to be allocated. Raises TooManyBytes."""
        if self._budget.held + size > self._budget.limit:
            self.check(size)
        self.add(size)

    def add(self, size: int) -> None:
        """For bytes that exist already, and so can only be counted. A negative size gives bytes back."""
        # A thread may still be decoding for a client that has left, and nobody would give its bytes back.
        if self._is_open:
            self.size += size
            self._request_size[0] += size
            self._budget.held += size

    def close(self, *_: object) -> None:
        self._request_size[0] -= self.size
        self._budget.held -= self.size
        self.size, self._is_open = 0, False

    def __enter__(self) -> Self:
        return self

    __exit__ = close


# This stands in where no client is involved, as when a command runs a model.
UNCOUNTED = ByteReservation(ByteBudget(2**63))
UNCOUNTED.close()
