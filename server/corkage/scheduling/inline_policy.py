"""Which runs of a model are so quick that they are better off on the event loop than on a thread."""

from collections.abc import Sequence
from operator import itemgetter, le
from typing import NamedTuple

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
_rows_of, _rest_of = itemgetter(slice(1)), itemgetter(slice(1, None))


class _QuickRun(NamedTuple):
    # This is the first axis of each input.
    rows: tuple[tuple[int, ...], ...]
    seconds: float


class InlinePolicy:
    """A request runs inline if inputs of its shapes, or with more rows, were seen to run quickly.

    One slow run of those ends all that.
    """

    def __init__(self, *, cost_follows_shape: bool, cores: int, slots: int) -> None:
        self._is_trusted = cost_follows_shape
        self._quick_seconds = _QUICK_SECONDS_WITH_ONE_SLOT if slots == 1 else _QUICK_SECONDS
        if cores == 1:
            self._quick_seconds = _QUICK_SECONDS_ON_ONE_CORE
        # These are the runs with the most rows, by the inputs' other axes.
        self._quick: dict[tuple[tuple[int, ...], ...], _QuickRun] = {}
        # A batch of quick requests may be slow, and goes to a thread if its inputs have more bytes than this.
        self.most_batch_bytes = 0.0

    def runs_in_a_turn(self, inputs: Sequence[Tensor]) -> int:
        """How many such requests may run inline one after the other. It is 0 if they need a thread."""
        if not self._is_trusted:
            return 0
        shapes = list(map(shape_of, inputs))
        run = self._quick.get(tuple(map(_rest_of, shapes)))
        return int(LONGEST_TURN_SECONDS / run.seconds) if run and all(map(le, map(_rows_of, shapes), run.rows)) else 0

    def note_run(self, inputs: Sequence[Tensor], seconds: float) -> None:
        if not self._is_trusted:
            return
        if seconds < self._quick_seconds:
            shapes = list(map(shape_of, inputs))
            rows, known = tuple(map(_rows_of, shapes)), self._quick.get(key := tuple(map(_rest_of, shapes)))
            if (rows, -seconds) > (known.rows, -known.seconds) if known else len(self._quick) < _MOST_SHAPES:
                self._quick[key] = _QuickRun(rows, seconds)
        elif seconds > _SLOW_SECONDS and self.runs_in_a_turn(inputs):
            self._is_trusted = False
        # Twice the rows never take more than twice as long.
        fitting = sum(map(bytes_of, inputs)) * LONGEST_TURN_SECONDS / seconds
        if seconds > LONGEST_TURN_SECONDS or fitting > self.most_batch_bytes:
            self.most_batch_bytes = fitting
