"""The batching policy: which requests may share a batch, what it costs, and how they go in and come out.

It has no clock, no queue and no state, so anything that answers rows with rows can use it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from corkage.config.kind_settings import DynamicBatching
from corkage.errors import InferenceFailed, LoadError, TooLarge
from corkage.scheduling.padding import Padder
from corkage.scheduling.rows import count_rows, merge_rows, split_rows
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import FREE, Dimension, PartialShape
from corkage.tensors.tensor import Tensor, name_of, shape_of
from corkage_client.wire.datatypes import NUMPY_TYPES

Tensors = Sequence[Tensor]

_after_rows = itemgetter(slice(1, None))

MAX_PARTS = 2**16
# A batch is chosen among this many requests, or among twice its most rows if that is more.
_LOOK_AHEAD = 256
# Padding is worth it while it costs less than another run would. A run costs at least this many elements, and
# otherwise about this share of a full batch.
_RUN_ELEMENTS, _RUN_SHARE = 32, 1 / 16


class Size(NamedTuple):
    """What the policy knows of a request."""

    rows: int
    # This is zero unless the request may be padded.
    length: int = 0
    # Requests share a batch only if their keys are equal.
    key: Hashable = None


class Choice(NamedTuple):
    # These are the positions of a batch's requests among the waiting ones.
    positions: list[int]
    # If so, waiting for further requests would gain nothing, or would hold up a full batch behind this one.
    is_full: bool


class BatchPolicy:
    """The `dynamic_batching` setting, fitted to a servable's ports."""

    def __init__(
        self, settings: DynamicBatching, inputs: Ports, outputs: Ports, advice: str = "", streams: int = 1
    ) -> None:
        """Raises LoadError if the ports take no batches. `advice` says how to open an input's first axis.

        With several `streams`, a batch leaves the others their shares of the waiting requests.
        """
        if settings.max_batch_elements and not settings.padding:
            raise LoadError("max_batch_elements counts rows times the padded length, so it needs padding")
        # An input without axes comes first, since no advice on another would then be of use.
        ordered = sorted(inputs, key=lambda port: port.shape.dimensions != ())
        bounds = [*(_most_rows(port, advice) for port in ordered), *(_most_rows(port, "") for port in outputs)]
        self._most_rows = min(filter(None, [settings.max_batch_size, *bounds]))
        self._most_elements = settings.max_batch_elements
        self._streams = 1 if settings.max_queue_delay_microseconds else streams
        self._look_ahead = max(_LOOK_AHEAD, 2 * self._most_rows)
        self.settings = settings.model_copy(update={"max_batch_size": self._most_rows})
        self.padder = Padder(settings.padding, inputs, outputs) if settings.padding else None
        self.warnings = self.padder.warnings if self.padder else []
        # A request may have more rows than the engine takes, since it is then run in parts.
        self.accepted = Ports(map(_with_any_number_of_rows, inputs))

    def measure(self, inputs: Tensors, company: Hashable = None) -> Size:
        """Only requests of the same company share a batch."""
        if self.padder:
            length, shapes = self.padder.measure(inputs)
            return Size(count_rows(inputs), length, (company, shapes))
        return Size(count_rows(inputs), 0, (company, *map(_after_rows, map(shape_of, inputs))))

    def most_rows(self, length: int) -> int:
        """A single row runs however long it is."""
        if length and self._most_elements:
            return max(1, min(self._most_rows, self._most_elements // length))
        return self._most_rows

    def most_members(self, inputs: Tensors) -> int:
        """How many requests like this one fill a batch."""
        size = self.measure(inputs)
        return max(1, self.most_rows(size.length) // size.rows)

    def choose(self, waiting: Iterable[Size]) -> Choice:
        """The next batch. It always holds the first request, so none starves, and then those nearest in length."""
        (rows, length, key), *others = islice(waiting, self._look_ahead)
        alike = [(position, each) for position, each in enumerate(others, 1) if each.key == key]
        most_padding = self._most_padding(length)
        if length:
            alike.sort(key=lambda entry: abs(entry[1].length - length))
        positions, longest, elements = [0], length, rows * length
        is_full = len(others) + 1 == self._look_ahead
        for position, other in alike:
            more_rows, longer = rows + other.rows, max(longest, other.length)
            more_elements = elements + other.rows * other.length
            if more_rows > self.most_rows(longer):
                is_full = True
            elif more_rows * longer - more_elements <= most_padding:
                positions.append(position)
                rows, longest, elements = more_rows, longer, more_elements
        is_full = is_full or rows >= self.most_rows(longest)
        if self.settings.max_queue_delay_microseconds and not is_full:
            is_full = self._holds_a_full_batch(each for each in others if each.key != key)
        return Choice(sorted(positions[: max(1, (len(others) + 1) // self._streams)]), is_full)

    def pack(self, lengths: Iterable[int]) -> list[int]:
        """The rows of each batch, for single rows that come longest first."""
        batches: list[int] = []
        longest = padding = 0
        for length in lengths:
            padding += longest - length
            if batches and batches[-1] < self.most_rows(longest) and padding <= self._most_padding(longest):
                batches[-1] += 1
            else:
                batches.append(1)
                longest, padding = length, 0
        return batches

    def _most_padding(self, length: int) -> float:
        return length and max(_RUN_ELEMENTS, _RUN_SHARE * (self._most_elements or self._most_rows * length))

    def _holds_a_full_batch(self, waiting: Iterable[Size]) -> bool:
        rows: Counter[Hashable] = Counter()
        for each in waiting:
            rows[each.key] += each.rows
            if rows[each.key] >= self.most_rows(each.length):
                return True
        return False

    def merge(self, requests: Sequence[Tensors], sizes: Sequence[Size]) -> list[Tensor]:
        if self.padder and (longest := max([size.length for size in sizes])):
            requests = [self.padder.pad(inputs, longest) for inputs in requests]
        return merge_rows(requests)

    def split(self, outputs: Tensors, sizes: Sequence[Size]) -> list[list[Tensor]]:
        """Each request's answer. Raises InferenceFailed if the outputs cannot be told apart for sure."""
        shares = split_rows(outputs, [size.rows for size in sizes])
        if self.padder and (longest := max([size.length for size in sizes])):
            return [self.padder.trim(share, size.length, longest) for share, size in zip(shares, sizes, strict=True)]
        return shares

    def part_rows(self, size: Size) -> list[int]:
        """The rows of each part of a request that is too large for one batch. The parts are about equal."""
        most = self.most_rows(size.length)
        if (count := -(-size.rows // most)) > MAX_PARTS:
            raise TooLarge(
                f"Too many rows - Expected: at most {MAX_PARTS * most}, which is {MAX_PARTS} batches; "
                f"Actual: {size.rows}"
            )
        rows, larger = divmod(size.rows, count)
        return [rows + 1] * larger + [rows] * (count - larger)


def join_parts(answers: Sequence[Tensors], rows: Sequence[int]) -> list[Tensor]:
    """The answer to a request that was run in parts with these rows."""
    ordered = [sorted(outputs, key=name_of) for outputs in answers]
    for outputs, count in zip(ordered, rows, strict=True):
        expected = [(tensor.name, tensor.datatype, (count, *tensor.shape[1:])) for tensor in ordered[0]]
        if [(tensor.name, tensor.datatype, tensor.shape) for tensor in outputs] != expected:
            raise InferenceFailed(
                f"Inference failed - the request is larger than a batch, and the answers to its parts cannot be "
                f"joined: {rows[0]} rows gave {ordered[0]}, and {count} rows {outputs}"
            )
    joined = {tensor.name: tensor for tensor in merge_rows(ordered)}
    return [joined[tensor.name] for tensor in answers[0]]


def _most_rows(port: Port, advice: str) -> int | None:
    rows = FREE if port.shape.dimensions is None else next(iter(port.shape.dimensions), None)
    has_rows_first = rows is not None and not (port.layout and port.batch_axis)
    if rows is None or rows.fixed or not has_rows_first:
        raise LoadError(
            f"dynamic_batching needs a first axis of any size on every input and output, but {port.name!r} is "
            f"{port.shape}{f' in layout {port.layout}' if port.layout else ''}"
            f"{f'; {advice}' if advice and has_rows_first else ''}"
        )
    if port.datatype not in NUMPY_TYPES and port.datatype != "BYTES":
        raise LoadError(f"dynamic_batching cannot cut {port.name!r} into rows, since it is {port.datatype}")
    return rows.high


def _with_any_number_of_rows(port: Port) -> Port:
    if not port.shape.dimensions or (rows := port.shape.dimensions[0]).low > 1:
        return port
    return replace(port, shape=PartialShape((Dimension(rows.low, None), *port.shape.dimensions[1:])))
