"""Reads a CSV file a block at a time."""

import codecs
import csv
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from corkage.errors import CorkageError
from corkage.tools.scoring.blocks import Block, Cells, order_note, spread
from corkage.tools.scoring.csv_layout import SAY_HEADER, find_layout
from corkage.tools.scoring.csv_numbers import (
    WHOLE_SO_FAR,
    AmbiguousNumber,
    NumberReader,
    datatype_shown_by,
    decimal_mark_in,
)
from corkage.tools.scoring.csv_quotes import BLOCK_CHARACTERS, Pieces
from corkage_client import InvalidRequest
from corkage_client.tables.batches import TableInputs
from corkage_client.tables.cells import expected, first_misfit, input_arrays, takes_strings
from corkage_client.tables.frames import Arrow
from corkage_client.tables.matching import Ports, check_width, match_columns
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

# A column whose text was read as numbers has their type under this key of its metadata.
NUMBER_TYPE = b"corkage.number_type"
_READABLE = (*NUMPY_TYPES, "BYTES")
_TOTAL = re.compile(r"\s*((grand |sub)?total(s|e|es)?|sum(a|me)?|gesamt|razem)\s*:?\s*", re.IGNORECASE)


class CsvSource:
    """Every cell is read as text, so that the columns which the model does not take come out as they went in."""

    def __init__(
        self,
        path: Path,
        ports: Ports,
        chosen: Sequence[str] | None,
        decimal_mark: str | None,
        header_number: int | None,
        quotes: str | None,
    ) -> None:
        if not ports or any(each.datatype not in _READABLE and each.shape != (-1,) for each in ports.values()):
            raise CorkageError("a CSV file does not say which cells are text, and the model declares no datatypes")
        layout = find_layout(path, chosen or list(ports), header_number, quotes)
        self._layout, delimiter = layout, layout.file.delimiter
        # A column without a name is pandas's index, or what a delimiter at the end of each line makes.
        named = [position for position, name in enumerate(layout.names) if name.strip()]
        header = Arrow(pa.table([[]] * len(named), [layout.names[position] for position in named]))
        try:
            matches = match_columns(header, ports, chosen)
            check_width(header.names, matches, ports, "--columns")
        except InvalidRequest as error:
            raise CorkageError(f"{error}. If those are not the header's names, {SAY_HEADER}") from None
        self.notes = layout.notes + order_note(header, matches)
        self._matches = {name: [named[each] for each in positions] for name, positions in matches.items()}
        sample = [row.cells for row in layout.sample if len(row.cells) == len(layout.names)]
        # These columns may have any type, and so get the one that their first rows show.
        shown = {
            name: datatype_shown_by([cells[positions[0]] for cells in sample])
            for name, positions in self._matches.items()
            if ports[name].datatype not in _READABLE
        }
        self._whole = {name for name, datatype in shown.items() if datatype == WHOLE_SO_FAR}
        self._ports = ports = {
            name: replace(port, datatype="FP64" if name in self._whole else shown.get(name, port.datatype))
            for name, port in ports.items()
        }
        self._datatypes = {
            position: "BYTES" if len(positions) == 1 and takes_strings(ports[name]) else ports[name].datatype
            for name, positions in self._matches.items()
            for position in positions
        }
        self._padded = _padded_texts(layout.names, sample, self._datatypes)
        self.notes += [
            f"the cells of {layout.names[each].strip()!r} are sent without the spaces around them"
            for each in self._padded
        ]
        numbers = (cells[each] for cells in sample for each, datatype in self._datatypes.items() if datatype != "BYTES")
        self._numbers = NumberReader(decimal_mark or decimal_mark_in(numbers), is_usual_csv=delimiter == ",")
        sample_bytes = sum(len(delimiter.join(row.cells).encode()) + 1 for row in layout.sample)
        self.rows = path.stat().st_size * len(layout.sample) // sample_bytes

    def blocks(self) -> Iterator[Block]:
        """A row of empty cells keeps its place, so that the output lines up with the file. It gets no answer."""
        pieces = Pieces(self._layout.file, self._layout.lines_above, self._layout.rows_above)
        first_row, unanswered, last_cells = 0, 0, []
        waiting: list[Any] = []
        for batch in self._batches(pieces):
            if len(filled := _filled_rows(batch)):
                above, end = sum(map(len, waiting)), int(filled[-1]) + 1
                rows = _as_batch(pa.Table.from_batches([*waiting, batch[:end]]))
                yield self._block(rows.rename_columns(self._layout.names), filled + above, first_row)
                first_row, unanswered = first_row + len(filled), unanswered + len(rows) - len(filled)
                last_cells, waiting, batch = [column[end - 1].as_py() for column in batch.columns], [], batch[end:]
            waiting += [batch] * bool(len(batch))
        if unanswered:
            self.notes.append(f"rows with only empty cells got no answer: {unanswered:,}")
        if waiting:
            self.notes.append(f"rows with only empty cells were left out at the end: {sum(map(len, waiting)):,}")
        if pieces.first_long_row:
            self.notes.append(f"a cell in quotes takes several lines, first in row {pieces.first_long_row}")
        if total := next(filter(_TOTAL.fullmatch, last_cells), None):
            self.notes.append(f"the last row says {total!r}, and was scored like any other")

    def _batches(self, pieces: Pieces) -> Iterator[Any]:
        file = self._layout.file
        # The header's own names may be empty, or come twice.
        names = list(map(str, range(len(self._layout.names))))
        blanks = f"{file.delimiter} \t" + '"' * (file.quotes != "none")
        parsing = pyarrow.csv.ParseOptions(
            delimiter=file.delimiter,
            quote_char=file.quotes != "none" and '"',
            newlines_in_values=True,
            # That is how a spreadsheet saves an empty cell of its only column.
            ignore_empty_lines=len(names) > 1,
            invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        for piece in pieces:
            # The library drops one byte-order mark, which must not be a cell's own.
            content = pa.py_buffer(codecs.BOM_UTF8 + piece)
            reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names)
            try:
                yield _as_batch(pyarrow.csv.read_csv(content, reading, parsing, converting))
            except pa.ArrowInvalid as error:
                raise CorkageError(self._fault() or str(error)) from None

    def _fault(self) -> str | None:
        """The library names neither the row nor the likely cause."""
        width, number = len(self._layout.names), 0
        try:
            for number, _, _, cells in self._layout.data_rows():
                if len(cells) != width:
                    return (
                        f"row {number} has {len(cells)} cells, and the header {width}: {reprlib.repr(cells)}. A cell "
                        f"with {self._layout.file.delimiter!r} in it needs quotes, and a quote has to be closed"
                    )
        except csv.Error:
            return f"the row after row {number} has a cell of more than {BLOCK_CHARACTERS} characters"
        return None

    def _block(self, rows: Any, filled: Array, first_row: int) -> Block:
        places = None if len(filled) == len(rows) else filled
        batch = rows if places is None else rows.take(places)
        kept, sent, fields = rows.columns, batch.columns, list(batch.schema)
        texts = Cells(batch, first_row, self._name_row)
        for position, datatype in self._datatypes.items():
            if datatype != "BYTES":
                sent[position], tidied = self._read_numbers(texts, position, sent[position], datatype)
                kept[position] = spread(tidied, places)
                fields[position] = fields[position].with_metadata({NUMBER_TYPE: str(sent[position].type)})
            elif position in self._padded:
                sent[position] = _unpadded(sent[position])
        cells = Cells(pa.record_batch(sent, self._layout.names), first_row, self._name_row)
        arrays = input_arrays(cells, self._matches, self._ports)
        for name in self._whole:
            if (np.abs(numbers := arrays[name]) < 2**53).all() and (numbers % 1 == 0).all():
                arrays[name] = numbers.astype(np.int64)
        inputs = TableInputs(cells, self._matches, arrays)
        return Block(pa.record_batch(kept, schema=pa.schema(fields)), inputs, places)

    def _read_numbers(self, cells: Cells, position: int, column: Any, datatype: str) -> tuple[Any, Any]:
        read = partial(self._numbers.read, datatype=datatype)
        try:
            return read(column)
        except ValueError:
            row = first_misfit(column, read)
        cell = reprlib.repr(column[row].as_py())
        try:
            read(column[row : row + 1])
        except AmbiguousNumber:
            problem = (
                f"{cell} may have a decimal mark or a thousands separator; say which with --decimal . or --decimal ,"
            )
            raise cells.bad_cell(row, position, problem) from None
        except ValueError:
            pass
        raise cells.bad_cell(row, position, f"Expected: {expected(datatype)}{self._numbers.style}; Actual: {cell}")

    def _name_row(self, row: int) -> str:
        return f"row {next(islice(self._layout.data_rows(), row, None)).number}"


def _padded_texts(names: list[str], sample: list[list[str]], datatypes: dict[int, str]) -> list[int]:
    """The text inputs whose first space belongs to the delimiter, as the names or the other columns show."""
    cells = {position: [row[position] for row in sample if row[position]] for position in range(1, len(names))}
    texts = [position for position in cells if datatypes.get(position) == "BYTES"]
    if all(name[:1] == " " for name in names[1:]):
        return [position for position in texts if any(cell[0] == " " for cell in cells[position])]
    spaced = [position for position, some in cells.items() if some and all(cell[0] == " " for cell in some)]
    has_spaced_numbers = any(datatypes.get(position, "BYTES") != "BYTES" for position in spaced)
    return [position for position in texts if position in spaced and has_spaced_numbers]


def _unpadded(column: Any) -> Any:
    """After a space, the library takes quotes for part of the text."""
    is_padded, trimmed = pc.starts_with(column, " "), pc.utf8_trim_whitespace(column)
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    trimmed = pc.if_else(pc.match_substring_regex(trimmed, r'^"([^"]|"")*"$'), unquoted, trimmed)
    return pc.if_else(is_padded, trimmed, column)


def _as_batch(table: Any) -> Any:
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return pa.record_batch(columns, table.schema.names)


def _filled_rows(batch: Any) -> Array:
    is_empty = np.ones(len(batch), bool)
    for column in batch.columns:
        is_empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
        if not is_empty.any():
            break
    return np.flatnonzero(~is_empty)
