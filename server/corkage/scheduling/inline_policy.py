"""Which runs of a model are so quick that they are better off on the event loop than on a thread."""

from collections.abc import Sequence

from corkage.tensors.tensor import Tensor, shape_of

# This is about what a hop to a thread and back costs.
_QUICK_SECONDS = 100e-6
# With one core nothing runs beside the engine anyway, and the two threads would only wait for each other.
_QUICK_SECONDS_ON_ONE_CORE = 2e-3
# This is longer than the pauses that a CPU quota causes.
_SLOW_SECONDS = 0.1
_MOST_SHAPES = 256
# After this long, probes and other models get a turn of the event loop.
LONGEST_TURN_SECONDS = 5e-3


class InlinePolicy:
    """A request runs inline if inputs of its shapes were seen to run quickly. One slow run of those ends all that."""

    def __init__(self, *, cost_follows_shape: bool, cores: int) -> None:
        self._is_trusted = cost_follows_shape
        self._quick_seconds = _QUICK_SECONDS if cores > 1 else _QUICK_SECONDS_ON_ONE_CORE
        self.runs_in_a_turn = int(LONGEST_TURN_SECONDS / self._quick_seconds)
        self._quick_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def allows(self, inputs: Sequence[Tensor]) -> bool:
        return self._is_trusted and tuple(map(shape_of, inputs)) in self._quick_shapes

    def note_run(self, inputs: Sequence[Tensor], seconds: float) -> None:
        if seconds < self._quick_seconds and len(self._quick_shapes) < _MOST_SHAPES:
            self._quick_shapes.add(tuple(map(shape_of, inputs)))
        elif seconds > _SLOW_SECONDS and self.allows(inputs):
            self._is_trusted = False
