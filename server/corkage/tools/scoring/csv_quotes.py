"""Reads a CSV file in pieces of whole rows, and sees that no quote is lost and none swallows a row."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from corkage.errors import CorkageError
from corkage.tools.scoring.csv_numbers import looks_like_number

# A cell may be this long, and the file is read in pieces of about this size.
BLOCK_CHARACTERS = 2**22
_SAY_QUOTES = "say which with --quotes standard, or with --quotes none if quotes are part of the text"


class CsvFile(NamedTuple):
    path: Path
    encoding: str
    delimiter: str
    # This is "standard" or "none" where it was given or is known. Otherwise quotes enclose cells while that is clear.
    quotes: str | None = None

    def open(self) -> IO[str]:
        return self.path.open(encoding=self.encoding, newline="")

    def split(self, lines: Iterable[str], *, strict: bool = False) -> Iterator[tuple[list[str], list[str]]]:
        """Each row's cells, and the lines that it takes. No line is read ahead."""
        taken: list[str] = []

        def recorded() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        csv.field_size_limit(BLOCK_CHARACTERS)
        quoting = csv.QUOTE_NONE if self.quotes == "none" else csv.QUOTE_MINIMAL
        for cells in csv.reader(recorded(), delimiter=self.delimiter, quoting=quoting, strict=strict):  # type: ignore[arg-type]
            yield cells, taken
            taken = []


def is_plain_tsv(file: CsvFile, width: int) -> bool:
    """Plain TSV has no quoting, but spreadsheets and pandas quote as in CSV. The first row that shows which decides."""
    doubtful = None
    with file.open() as lines:
        for number, line in enumerate(lines, 1):
            if '"' not in line:
                continue
            try:
                cells, taken = next(file.split(chain([line], lines), strict=True))
            except csv.Error:
                return True
            # A program that quotes would leave no quote bare, and no row with too few cells.
            if cells == (plain := line.rstrip("\r\n").split(file.delimiter)) or len(plain) == width != len(cells):
                return True
            if len(taken) > 1:
                needs_quotes = not _may_be_rows(cells, file.delimiter)
            else:
                needs_quotes = len(plain) != len(cells) or any(each[:1] == '"' and '""' in each[1:-1] for each in plain)
            is_quoted_header = number == 1 and len(taken) == 1 and all(each[:1] == '"' for each in plain)
            if needs_quotes or is_quoted_header:
                return False
            doubtful = doubtful or number
    if doubtful:
        raise CorkageError(f"the quotes in row {doubtful} may enclose a cell or belong to it; {_SAY_QUOTES}")
    return False


class Pieces:
    """The rows below some lines, in UTF-8.

    The library's own pieces would not do: it lets faulty quotes pass, and drops a cell's line feed that begins a piece.
    """

    def __init__(self, file: CsvFile, lines_above: int, rows_above: int) -> None:
        self._file, self._lines_above, self._last_row = file, lines_above, rows_above
        self.first_long_row: int | None = None
        # Most pieces are so, which the library can tell far sooner than Python can split them.
        ends = rf"\x{ord(file.delimiter):02x}\r\n"
        cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{ends}][^{ends}]*|)'
        self._one_line_cells = rf"\A{cell}(?:[{ends}]{cell})*\z"
        self._quoted_cell = re.compile(rf'(?<![^{ends}])"[^"\r\n]*"(?![^"{ends}])')
        self._quotes_elsewhere = False

    def __iter__(self) -> Iterator[bytes]:
        with self._file.open() as lines:
            self._quotes_elsewhere = bool(self._quoted_cell.search("".join(islice(lines, self._lines_above))))
            while text := lines.read(BLOCK_CHARACTERS) + lines.readline():
                piece = text.encode()
                if self._file.quotes != "none" and '"' in text:
                    self._quotes_elsewhere = self._quotes_elsewhere or bool(self._quoted_cell.search(text))
                    if not pc.match_substring_regex(pa.scalar(piece), self._one_line_cells).as_py():
                        yield "".join(self._checked_lines(text, lines)).encode()
                        continue
                self._last_row += len(piece.splitlines()) if "\r" in text else text.count("\n")
                yield piece

    def _checked_lines(self, text: str, following: IO[str]) -> Iterator[str]:
        """The text, and then the following lines that its last row takes."""
        own = io.StringIO(text, newline="")
        try:
            for cells, taken in self._file.split(chain(own, following), strict=True):
                self._last_row += 1
                if len(taken) > 1:
                    self._check_long_row(cells)
                yield from taken
                if own.tell() == len(text):
                    return
        except csv.Error:
            raise CorkageError(
                f"row {self._last_row + 1} has a quote that is not closed, or text after a closing quote. Put the cell "
                "in quotes and double those within it, or give --quotes none if all quotes are part of the text"
            ) from None

    def _check_long_row(self, cells: list[str]) -> None:
        self.first_long_row = self.first_long_row or self._last_row
        # Any line of text may pass for a row of text, so that alone is no cause to doubt a file that quotes its cells.
        is_trusted = self._file.quotes or (self._quotes_elsewhere and not any(map(looks_like_number, cells)))
        if not is_trusted and _may_be_rows(cells, self._file.delimiter):
            raise CorkageError(
                f"row {self._last_row} has a cell in quotes whose lines may as well be rows of their own; {_SAY_QUOTES}"
            )


def _may_be_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the lines of a cell make rows like the one that holds it, with numbers in the same columns."""
    numbers = [position for position, cell in enumerate(cells) if looks_like_number(cell)]

    def fits(row: list[str]) -> bool:
        return len(row) == len(cells) and all(not row[each].strip() or looks_like_number(row[each]) for each in numbers)

    for position, cell in enumerate(cells):
        first, *others = (line.split(delimiter) for line in re.split(r"[\r\n]+", cell))
        if others:
            after = cells[position + 1 :]
            others[-1] += after
            # The quote may have been opened for the sake of a delimiter in the text, so the first line may have more.
            begins_row = fits([*cells[:position], first[0], *first[max(len(first) - len(after), 1) :]])
            if begins_row and 2 * sum(map(fits, others)) > len(others):
                return True
    return False
