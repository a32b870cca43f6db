"""Where the table lies in a CSV file as a spreadsheet saved it: its delimiter, its header and its first row."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from corkage.errors import CorkageError
from corkage_client import InvalidRequest
from corkage_client._tables.matching import find_column

# A row may be this long, and the file is read in pieces of this size.
BLOCK_BYTES = 2**22
SAY_HEADER = "give the header's row with --header, or 0 if there is none"
SAVE_AS_UTF8 = "the file is not UTF-8; in a spreadsheet, save it as CSV UTF-8"

# Of two that fit equally well the first wins, since commas are also found within numbers.
_DELIMITERS = ";\t|,"
# A file of one column is split by this, which no text holds, so that its commas need no quotes.
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 200, 20
_NUMBER = re.compile(
    r"\s*([-+\N{MINUS SIGN}]?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?|#?n/?a|nan|null|true|false)\s*", re.IGNORECASE
)


class Row(NamedTuple):
    """A row that is not empty."""

    # Rows are numbered as a spreadsheet shows them. A row with a line break in a cell takes several lines.
    number: int
    lines_before: int
    cells: list[str]


class Layout(NamedTuple):
    path: Path
    encoding: str
    delimiter: str
    names: list[str]
    # These are the first rows of data.
    sample: list[Row]
    notes: list[str]

    def data_rows(self) -> Iterator[Row]:
        """Reads the file once more, and slowly. That is worth it only to say where a fault lies."""
        return (row for row in _rows(self.path, self.encoding, self.delimiter) if row.number >= self.sample[0].number)

    def check_quotes(self) -> None:
        """A quote that is left open makes one cell of many rows, and the library lets that pass. This is slow too."""
        with self.path.open(encoding=self.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=self.delimiter, strict=True)
            for number in count(1):
                lines_before = reader.line_num
                try:
                    if next(reader, None) is None:
                        return
                except csv.Error:
                    if reader.line_num > lines_before + 1:
                        raise CorkageError(f"row {number} has a quote that is not closed") from None


def find_layout(path: Path, wanted: Sequence[str], header_number: int | None) -> Layout:
    """`wanted` are names that the header is likely to have. `header_number` is its row, if given, or 0 for none."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise CorkageError("it is a workbook or a Parquet file, despite its name; save it as CSV")
    encoding = json.detect_encoding(start)
    samples = {delimiter: _sample(path, encoding, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda each: _fit(samples[each], wanted))
    if not (rows := samples[delimiter]):
        raise CorkageError("it has no rows")
    if len((_named_row(rows, wanted) or _first_full_row(rows)).cells) == 1:
        rows = _sample(path, encoding, delimiter := _NO_DELIMITER) or rows
    if header_number is None:
        first, is_header = _first_row(rows, wanted)
    else:
        first, is_header = next((row for row in rows if row.number == header_number), rows[0]), bool(header_number)
        if is_header and first.number != header_number:
            raise CorkageError(f"row {header_number} is empty, or too far down to be the header")
    notes = [f"the table starts at row {first.number}, and what is above is left out"] * (first is not rows[0])
    if header_number is None and not is_header:
        notes.append(f"row {first.number} holds numbers, so it is taken as data and not as a header")
    if not (sample := rows[rows.index(first) + is_header :]):
        raise CorkageError("it has no rows below its header")
    names = first.cells if is_header else [str(position + 1) for position in range(len(first.cells))]
    return Layout(path, encoding, delimiter, names, sample, notes)


def _first_row(rows: list[Row], wanted: Sequence[str]) -> tuple[Row, bool]:
    """Where the table starts, and whether that row is a header. Raises CorkageError rather than lose a row."""
    first, named = _first_full_row(rows), _named_row(rows, wanted)
    if named and not _is_data(named):
        above = rows[: rows.index(named)]
        is_apart = bool(above) and above[-1].number + 1 < named.number and len(above) < _MOST_TITLE_ROWS // 4
        if is_apart or all(_filled(row) < _filled(named) for row in above):
            return named, True
        raise CorkageError(f"row {named.number} has the names of a header, but comes after other rows; {SAY_HEADER}")
    cells = [cell for cell in first.cells if cell]
    # pandas numbers the columns from 0 if they have no names, and leaves the index's name empty.
    if cells == [str(position) for position in range(len(cells))]:
        if first.cells[0]:
            raise CorkageError(f"row {first.number} counts from 0, and may be a header or data; {SAY_HEADER}")
        return first, True
    if len(first.cells) == 1 and not _is_data(first) and rows[1:] and rows[1].number > first.number + 1:
        raise CorkageError(f"row {first.number} stands apart, and may be a title or the header; {SAY_HEADER}")
    return first, not _is_data(first)


def _rows(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(BLOCK_BYTES)
    with path.open(encoding=encoding, newline="") as file:
        reader, lines_before = csv.reader(file, delimiter=delimiter), 0
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield Row(number, lines_before, cells)
            lines_before = reader.line_num


def _sample(path: Path, encoding: str, delimiter: str) -> list[Row]:
    sample: list[Row] = []
    # With the wrong delimiter, a quote may seem never to close.
    with closing(_rows(path, encoding, delimiter)) as rows, suppress(csv.Error):  # type: ignore[type-var]
        sample += islice(rows, _SAMPLE_ROWS)
    return sample


def _fit(rows: list[Row], wanted: Sequence[str]) -> tuple[int, int]:
    """The width of the header that has the names, and then how many rows are split alike."""
    width, alike = _usual_width(rows)
    return len(named.cells) if (named := _named_row(rows, wanted)) else 0, alike * (width > 1)


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. In a short file, titles may be as many."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths.items(), key=lambda each: each[::-1], default=(0, 0))


def _named_row(rows: list[Row], wanted: Sequence[str]) -> Row | None:
    for row in rows[:_MOST_TITLE_ROWS] if wanted else ():
        try:
            if all(find_column(row.cells, name) is not None for name in wanted):
                return row
        except InvalidRequest:
            # It has a name twice, which is refused once the columns are matched.
            return row
    return None


def _first_full_row(rows: list[Row]) -> Row:
    """A spreadsheet fills a title's row up with empty cells, and pandas leaves the first name of a header empty."""
    width, _ = _usual_width(rows)
    wide = [row for row in rows if len(row.cells) == width]
    return next((row for row in wide if _is_data(row) or _filled(row) + (not row.cells[0]) > width / 2), wide[0])


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _is_data(row: Row) -> bool:
    """Whether most of its cells are numbers, or stand for missing ones."""
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells) > _filled(row) / 2
