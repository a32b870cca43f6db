"""How long to leave alone something that keeps failing."""

import time


class BackOff:
    """The pause doubles with each failure in a row."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest, self._pause, self.until = longest_seconds, 1.0, 0.0

    def note_failure(self, at_least_seconds: float = 0) -> None:
        self._pause = min(2 * self._pause, self._longest)
        self.until = time.monotonic() + max(self._pause, at_least_seconds)

    def note_success(self) -> None:
        self._pause, self.until = 1.0, 0.0

    @property
    def seconds_left(self) -> float:
        return max(0, self.until - time.monotonic())
