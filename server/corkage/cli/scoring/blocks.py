"""A piece of what is scored, small enough to hold in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from corkage_client._tables.batches import TableInputs
from corkage_client._tables.frames import Arrow
from corkage_client._tables.matching import Matches


class Cells(Arrow):
    """Some rows of a file, which names them as the file's user would."""

    def __init__(self, table: Any, first_row: int, name_row: Callable[[int], str]) -> None:
        super().__init__(table)
        self._first_row, self._name_row = first_row, name_row

    def row_name(self, row: int) -> str:
        return self._name_row(self._first_row + row)


class Block(NamedTuple):
    # This Arrow table goes into the output, before the answer's columns.
    kept: Any
    inputs: TableInputs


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
