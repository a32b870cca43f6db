"""The bytes of requests that this process holds: as they arrive, and again while they wait or run."""

from corkage.errors import TooManyBytes


class ByteBudget:
    """Used only from the event loop."""

    __slots__ = ("held", "limit")

    def __init__(self) -> None:
        self.held, self.limit = 0, 2**63

    def check(self, size: int, *, own: int = 0) -> None:
        """A request that is alone always fits, so this is never a second limit on its size."""
        if self.held + size > self.limit and self.held > own:
            raise TooManyBytes(
                f"The server is overloaded - it holds {self.held} bytes of requests, and {size} more would pass "
                f"{self.limit} (--max_bytes_in_flight)"
            )

    def take(self, size: int, *, own: int = 0) -> None:
        """`own` is what the same request has taken before."""
        if self.held + size > self.limit:
            self.check(size, own=own)
        self.held += size

    def give_back(self, size: int) -> None:
        self.held -= size


IN_FLIGHT = ByteBudget()


class ByteReservation:
    """`with Holding() as holding:` gives back all that it took."""

    __slots__ = ("_size",)

    def __enter__(self) -> "ByteReservation":
        self._size = 0
        return self

    def take(self, size: int) -> None:
        IN_FLIGHT.take(size, own=self._size)
        self._size += size

    def __exit__(self, *_: object) -> None:
        IN_FLIGHT.give_back(self._size)
