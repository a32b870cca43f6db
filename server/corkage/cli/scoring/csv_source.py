"""Reads a CSV file a block at a time."""

import csv
import reprlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from corkage.cli.scoring.blocks import Block, Cells, order_note
from corkage.cli.scoring.csv_layout import BLOCK_BYTES, SAVE_AS_UTF8, SAY_HEADER, find_layout
from corkage.cli.scoring.csv_numbers import AmbiguousNumber, NumberReader, decimal_mark_in
from corkage.errors import CorkageError
from corkage_client import InvalidRequest
from corkage_client._tables.batches import TableInputs
from corkage_client._tables.cells import expected, first_misfit, input_arrays, takes_strings
from corkage_client._tables.frames import Arrow
from corkage_client._tables.matching import Ports, check_width, match_columns
from corkage_client.wire.datatypes import NUMPY_TYPES

# A column whose text was read as numbers has their type under this key of its metadata.
NUMBER_TYPE = b"corkage.number_type"


class CsvSource:
    """Every cell is read as text, so that the columns which the model does not take come out as they went in."""

    def __init__(
        self,
        path: Path,
        ports: Ports,
        chosen: Sequence[str] | None,
        decimal_mark: str | None,
        header_number: int | None,
    ) -> None:
        if not ports or any(port.datatype not in (*NUMPY_TYPES, "BYTES") for port in ports.values()):
            raise CorkageError("a CSV file does not say which cells are text, and the model declares no datatypes")
        self._ports, self._layout = ports, (layout := find_layout(path, chosen or list(ports), header_number))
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
        self._datatypes = {
            position: "BYTES" if len(positions) == 1 and takes_strings(ports[name]) else ports[name].datatype
            for name, positions in self._matches.items()
            for position in positions
        }
        sample = [row.cells for row in layout.sample if len(row.cells) == len(layout.names)]
        # A space that begins each of a column's cells belongs to the delimiter.
        self._padded = [
            position
            for position, datatype in self._datatypes.items()
            if datatype == "BYTES"
            and position
            and all(cells[position][:1] in (" ", "") for cells in sample)
            and any(cells[position] for cells in sample)
        ]
        self.notes += [
            f"spaces around the cells of {layout.names[each].strip()!r} are left out" for each in self._padded
        ]
        numbers = (cells[each] for cells in sample for each, datatype in self._datatypes.items() if datatype != "BYTES")
        self._numbers = NumberReader(decimal_mark or decimal_mark_in(numbers), is_usual_csv=layout.delimiter == ",")
        sample_bytes = sum(len(layout.delimiter.join(row.cells).encode()) + 1 for row in layout.sample)
        self.rows = path.stat().st_size * len(layout.sample) // sample_bytes

    def blocks(self) -> Iterator[Block]:
        first_row, all_rows, has_line_breaks = 0, 0, False
        texts = [each for each in range(len(self._layout.names)) if self._datatypes.get(each, "BYTES") == "BYTES"]
        for batch in self._batches():
            if not has_line_breaks and (has_line_breaks := any(_has_line_break(batch[each]) for each in texts)):
                self._layout.check_quotes()
            all_rows += len(batch)
            if len(batch := _without_empty_rows(batch)):
                yield self._block(batch.rename_columns(self._layout.names), first_row)
                first_row += len(batch)
        if all_rows > first_row:
            self.notes.append(f"rows with only empty cells were left out: {all_rows - first_row:,}")

    def _batches(self) -> Iterator[Any]:
        layout = self._layout
        # The header's own names may be empty, or come twice.
        names = list(map(str, range(len(layout.names))))
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=BLOCK_BYTES,
            skip_rows=layout.sample[0].lines_before,
            column_names=names,
            encoding=layout.encoding.removesuffix("-sig"),
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(f'{layout.delimiter}" \t') else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with pyarrow.csv.open_csv(layout.path, reading, parsing, converting) as reader:
                yield from reader
        except pa.ArrowInvalid as error:
            raise CorkageError(self._fault() or str(error)) from None

    def _fault(self) -> str | None:
        """The library names neither the row nor the likely cause."""
        width, number = len(self._layout.names), 0
        try:
            for number, _, cells in self._layout.data_rows():
                if len(cells) != width:
                    return (
                        f"row {number} has {len(cells)} cells, and the header {width}: {reprlib.repr(cells)}. A cell "
                        f"with {self._layout.delimiter!r} in it needs quotes, and a quote has to be closed"
                    )
        except UnicodeError:
            return SAVE_AS_UTF8
        except csv.Error:
            return f"the row after row {number} is longer than {BLOCK_BYTES} bytes, or has a quote that is not closed"
        return None

    def _block(self, batch: Any, first_row: int) -> Block:
        kept, sent, fields = batch.columns, batch.columns, list(batch.schema)
        texts = Cells(batch, first_row, self._name_row)
        for position, datatype in self._datatypes.items():
            if datatype != "BYTES":
                sent[position], kept[position] = self._read_numbers(texts, position, kept[position], datatype)
                fields[position] = fields[position].with_metadata({NUMBER_TYPE: str(sent[position].type)})
            elif position in self._padded:
                sent[position] = kept[position] = _unpadded(kept[position])
        cells = Cells(pa.record_batch(sent, self._layout.names), first_row, self._name_row)
        inputs = TableInputs(cells, self._matches, input_arrays(cells, self._matches, self._ports))
        return Block(pa.record_batch(kept, schema=pa.schema(fields)), inputs)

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


def _unpadded(column: Any) -> Any:
    """After a space, the library takes quotes for part of the text."""
    column = pc.utf8_trim_whitespace(column)
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(column, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(column, r'^"([^"]|"")*"$'), unquoted, column)


def _has_line_break(column: Any) -> bool:
    text = bytes(column.buffers()[2] or b"")
    return b"\n" in text or b"\r" in text


def _without_empty_rows(batch: Any) -> Any:
    is_empty = None
    for column in batch.columns:
        is_blank = pc.equal(pc.utf8_trim_whitespace(column), "")
        is_empty = is_blank if is_empty is None else pc.and_(is_empty, is_blank)
        if not pc.any(is_empty).as_py():
            return batch
    return batch.filter(pc.invert(is_empty))
