"""A piece of what is scored, small enough to hold in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from corkage_client.tables.batches import TableInputs
from corkage_client.tables.frames import Arrow
from corkage_client.tables.matching import Matches
from corkage_client.wire.datatypes import Array


class Cells(Arrow):
    """Some rows of a file, which names them as the file's user would."""

    def __init__(self, table: Any, first_row: int, name_row: Callable[[int], str]) -> None:
        super().__init__(table)
        self._first_row, self._name_row = first_row, name_row

    def row_name(self, row: int) -> str:
        return self._name_row(self._first_row + row)


class Kept(NamedTuple):
    """Rows that go into the output, before the answer's columns."""

    table: Any
    # If not all of them get an answer, these do. The last is always among them.
    places: Array | None


class Block(NamedTuple):
    kept: Any
    inputs: TableInputs
    # These are the rows of `kept` that the inputs are from, unless that is all of them.
    places: Array | None = None

    def kept_for(self, rows: range) -> Kept:
        """These rows of the inputs, each with the rows just above it that get no answer."""
        if self.places is None:
            return Kept(self.kept[rows.start : rows.stop], None)
        start, places = int(self.places[rows.start - 1]) + 1 if rows.start else 0, self.places[rows.start : rows.stop]
        return Kept(self.kept[start : int(places[-1]) + 1], places - start)


def spread(column: Any, places: Array | None) -> Any:
    """A column with these cells at those places, and empty cells between them."""
    if places is None:
        return column
    sources = np.full(places[-1] + 1, -1)
    sources[places] = np.arange(len(places))
    return column.take(pa.array(sources, mask=sources < 0))


class Source(Protocol):
    """A file or a folder to score."""

    # This may be an estimate.
    rows: int
    # The user should know these things about how it is read. More may be added as it is read.
    notes: list[str]

    def blocks(self) -> Iterator[Block]: ...


def order_note(cells: Arrow, matches: Matches) -> list[str]:
    """Columns that go to an input by their position are listed, since nothing can check their order."""
    for name, positions in matches.items():
        used = [str(cells.names[position]) for position in positions]
        if len(matches) == 1 and [each.strip().casefold() for each in used] != [name.casefold()]:
            listed = ", ".join(used if len(used) <= 12 else [*used[:9], "...", *used[-2:]])
            return [f"the input {name!r} takes the column{'s, in this order,' * (len(used) > 1)} {listed}"]
    return []
