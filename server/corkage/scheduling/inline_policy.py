"""Which runs of a model are so quick that they are better off on the event loop than on a thread."""

from collections.abc import Sequence

from corkage.tensors.tensor import Tensor, bytes_of, shape_of

# This is about what a hop to a thread and back costs.
_QUICK_SECONDS = 100e-6
# A model's only slot has all the cores, so on a thread it and the event loop would mostly wait for each other.
_QUICK_SECONDS_WITH_ONE_SLOT, _QUICK_SECONDS_ON_ONE_CORE = 1e-3, 2e-3
# After this long, probes and other models get a turn of the event loop.
LONGEST_TURN_SECONDS = 5e-3
# This is longer than the pauses that a CPU quota causes.
_SLOW_SECONDS = 0.1
_MOST_SHAPES = 256


class InlinePolicy:
    """A request runs inline if inputs of its shapes were seen to run quickly. One slow run of those ends all that."""

    def __init__(self, *, cost_follows_shape: bool, cores: int, slots: int) -> None:
        self._is_trusted = cost_follows_shape
        self._quick_seconds = _QUICK_SECONDS_WITH_ONE_SLOT if slots == 1 else _QUICK_SECONDS
        if cores == 1:
            self._quick_seconds = _QUICK_SECONDS_ON_ONE_CORE
        # Each quick shape has here the time of its latest quick run.
        self._seconds: dict[tuple[tuple[int, ...], ...], float] = {}
        # A batch of quick requests may be slow, and goes to a thread if its inputs have more bytes than this.
        self.most_batch_bytes = 0.0

    def allows(self, inputs: Sequence[Tensor]) -> bool:
        return self._is_trusted and tuple(map(shape_of, inputs)) in self._seconds

    def runs_in_a_turn(self, inputs: Sequence[Tensor]) -> int:
        """How many such requests may run inline one after the other, or 1 if none may."""
        return int(LONGEST_TURN_SECONDS / self._seconds[tuple(map(shape_of, inputs))]) if self.allows(inputs) else 1

    def note_run(self, inputs: Sequence[Tensor], seconds: float) -> None:
        if not self._is_trusted:
            return
        shapes = tuple(map(shape_of, inputs))
        if seconds < self._quick_seconds and (shapes in self._seconds or len(self._seconds) < _MOST_SHAPES):
            self._seconds[shapes] = seconds
        elif seconds > _SLOW_SECONDS and shapes in self._seconds:
            self._is_trusted = False
        # Twice the rows never take more than twice as long.
        fitting = sum(map(bytes_of, inputs)) * LONGEST_TURN_SECONDS / seconds
        if seconds > LONGEST_TURN_SECONDS or fitting > self.most_batch_bytes:
            self.most_batch_bytes = fitting
