"""Where the table lies in a CSV file as a spreadsheet saved it: its delimiter, its header and its first row."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from corkage.config.text_files import encoding_of
from corkage.errors import CorkageError
from corkage.tools.scoring.csv_numbers import looks_like_number
from corkage.tools.scoring.csv_quotes import CsvFile, is_plain_tsv
from corkage_client import InvalidRequest
from corkage_client.tables.matching import find_column

SAY_HEADER = "give the header's row with --header, or 0 if there is none"
SAVE_AS_UTF8 = "the file is not UTF-8; in a spreadsheet, save it as CSV UTF-8"

# Of two that fit equally well the first wins, since commas are also found within numbers.
_DELIMITERS = ";\t|,"
# A file of one column is split by this, which no text holds, so that its commas need no quotes.
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 200, 20


class CsvRow(NamedTuple):
    """A row that is not empty."""

    # Rows are numbered as a spreadsheet shows them. A row with a line break in a cell takes several lines.
    number: int
    lines_before: int
    lines_through: int
    cells: list[str]


class Layout(NamedTuple):
    file: CsvFile
    names: list[str]
    # The data begins after so many lines, which make so many rows.
    lines_above: int
    rows_above: int
    # These are the first rows of data.
    sample: list[CsvRow]
    notes: list[str]

    def data_rows(self) -> Iterator[CsvRow]:
        """Reads the file once more, and slowly. That is worth it only to say where a fault lies."""
        return (row for row in _rows(self.file) if row.number > self.rows_above)


def find_layout(path: Path, wanted: Sequence[str], header_number: int | None, quotes: str | None) -> Layout:
    """`wanted` are names that the header is likely to have. `header_number` is its row, if given, or 0 for none."""
    file, rows = _split_into_cells(path, wanted, quotes)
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
    if is_header:
        return Layout(file, first.cells, first.lines_through, first.number, sample, notes)
    names = [str(position + 1) for position in range(len(first.cells))]
    lines_above, rows_above = (0, 0) if first is rows[0] else (first.lines_before, first.number - 1)
    return Layout(file, names, lines_above, rows_above, sample, notes)


def _split_into_cells(path: Path, wanted: Sequence[str], quotes: str | None) -> tuple[CsvFile, list[CsvRow]]:
    """How the file is split, and its first rows."""
    with path.open("rb") as content:
        start = content.read(4)
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise CorkageError("it is a workbook or a Parquet file, despite its name; save it as CSV")
    files = [CsvFile(path, encoding_of(start), delimiter, quotes) for delimiter in _DELIMITERS]
    # In plain TSV, a quote that begins a cell would seem to swallow the rows below.
    files += [CsvFile(path, files[0].encoding, "\t", "none")] * (not quotes)
    file, rows = max(((each, _sample(each)) for each in files), key=lambda each: _fit(each[1], wanted))
    if not rows:
        raise CorkageError("it has no rows")
    width = len((_named_row(rows, wanted) or _first_full_row(rows)).cells)
    file = file._replace(delimiter=file.delimiter if width > 1 else _NO_DELIMITER, quotes=quotes)
    is_tsv = file.delimiter == "\t" or (width == 1 and path.suffix.lower() == ".tsv")
    if is_tsv and not quotes and is_plain_tsv(file, width):
        file = file._replace(quotes="none")
    return file, _sample(file) or rows


def _first_row(rows: list[CsvRow], wanted: Sequence[str]) -> tuple[CsvRow, bool]:
    """Where the table starts, and whether that row is a header. Raises CorkageError rather than lose a row."""
    if (named := _named_row(rows, wanted)) and not _is_data(named):
        if not _has_only_titles_above(named, rows, is_named=True):
            raise CorkageError(
                f"row {named.number} has the names of a header, but comes after other rows; {SAY_HEADER}"
            )
        return named, True
    if not _has_only_titles_above(first := _first_full_row(rows), rows, is_named=False):
        raise CorkageError(f"the rows above row {first.number} may be a title or part of the table; {SAY_HEADER}")
    cells = [cell for cell in first.cells if cell]
    # pandas numbers the columns from 0 if they have no names, and leaves the index's name empty.
    if cells == [str(position) for position in range(len(cells))]:
        if first.cells[0]:
            raise CorkageError(f"row {first.number} counts from 0, and may be a header or data; {SAY_HEADER}")
        return first, True
    if _is_data(first):
        return first, False
    if (below := rows[rows.index(first) + 1 :]) and not _heads_numbers(first, below):
        raise CorkageError(f"row {first.number} may be the header or data; {SAY_HEADER}")
    return first, True


def _has_only_titles_above(first: CsvRow, rows: list[CsvRow], *, is_named: bool) -> bool:
    """A title has fewer cells than the table. So may a row of data, so something else has to speak for it too."""
    if not (above := rows[: rows.index(first)]):
        return True
    is_apart = above[-1].number + 1 < first.number
    if is_named:
        return all(_filled(row) < _filled(first) for row in above) or (is_apart and sum(map(_filled, above)) == 1)
    is_caption = not _is_data(first) and all(_filled(row) == 1 for row in above)
    return (is_apart or is_caption) and all(_filled(row) < _filled(first) and not _is_data(row) for row in above)


def _heads_numbers(first: CsvRow, below: list[CsvRow]) -> bool:
    """Whether it holds no number, and has a name above a column of numbers. Nothing else tells a header from data."""
    columns = zip(*(row.cells for row in below if len(row.cells) == len(first.cells)), strict=True)
    return not any(map(looks_like_number, first.cells)) and any(
        name.strip() and _mostly_numbers(column) for name, column in zip(first.cells, columns, strict=False)
    )


def _rows(file: CsvFile) -> Iterator[CsvRow]:
    with file.open() as lines:
        lines_before = 0
        for number, (cells, taken) in enumerate(file.split(lines), 1):
            if "".join(cells).strip():
                yield CsvRow(number, lines_before, lines_before + len(taken), cells)
            lines_before += len(taken)


def _sample(file: CsvFile) -> list[CsvRow]:
    sample: list[CsvRow] = []
    # With the wrong delimiter, a quote may seem never to close.
    with closing(_rows(file)) as rows, suppress(csv.Error):  # type: ignore[type-var]
        sample += islice(rows, _SAMPLE_ROWS)
    return sample


def _fit(rows: list[CsvRow], wanted: Sequence[str]) -> tuple[int, int]:
    """The width of the header that has the names, and then how many rows are split alike."""
    width, alike = _usual_width(rows)
    return len(named.cells) if (named := _named_row(rows, wanted)) else 0, alike * (width > 1)


def _usual_width(rows: list[CsvRow]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. In a short file, titles may be as many."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths.items(), key=lambda each: each[::-1], default=(0, 0))


def _named_row(rows: list[CsvRow], wanted: Sequence[str]) -> CsvRow | None:
    for row in rows[:_MOST_TITLE_ROWS] if wanted else ():
        try:
            if all(find_column(row.cells, name) is not None for name in wanted):
                return row
        except InvalidRequest:
            # It has a name twice, which is refused once the columns are matched.
            return row
    return None


def _first_full_row(rows: list[CsvRow]) -> CsvRow:
    """A spreadsheet fills a title's row up with empty cells, and pandas leaves the first name of a header empty."""
    width, _ = _usual_width(rows)
    wide = [row for row in rows if len(row.cells) == width]
    return next((row for row in wide if _is_data(row) or _filled(row) + (not row.cells[0]) > width / 2), wide[0])


def _filled(row: CsvRow) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _is_data(row: CsvRow) -> bool:
    return _mostly_numbers(row.cells)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(looks_like_number, cells)) > sum(bool(cell.strip()) for cell in cells)
