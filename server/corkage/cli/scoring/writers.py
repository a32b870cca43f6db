"""Writes scored rows as CSV, Parquet or lines of JSON."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from corkage.cli.scoring.csv_source import NUMBER_TYPE
from corkage.errors import CorkageError
from corkage.runtime.output_files import output_file
from corkage_client._tables.answers import check_same_columns
from corkage_client._tables.frames import Columns

# A spreadsheet runs a cell that starts so as a formula, unless it is only a number.
_FORMULA, _NUMBER = r"^(\s*[-+=@]|[\t\r])", r"^ *[-+][\d.,]*([eE][-+]?\d+)? *$"
_ROW_GROUP_BYTES = 2**25


class Writer:
    """Puts the answer's columns after the rows that they belong to."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._answer_names: list[str] = []

    def add(self, kept: Any, answer: Columns) -> None:
        self._answer_names = self._answer_names or list(answer)
        check_same_columns(self._answer_names, answer)
        fields: dict[str, Any] = {}
        for field in kept.schema:
            name = field.name
            # Neither Parquet nor JSON can hold a name twice.
            while name in fields:
                name += "_"
            fields[name] = field.with_name(name)
        columns = [pa.array(column) for column in answer.values()]
        for name, column in zip(answer, columns, strict=True):
            # A table that is scored often has the true label, under the very name of the model's output.
            while name in fields:
                name = f"predicted_{name}"
            fields[name] = pa.field(name, column.type)
        self._write(pa.record_batch([*kept.columns, *columns], schema=pa.schema(fields.values())))

    def _write(self, batch: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self._file.flush()


class CsvWriter(Writer):
    _has_header = False

    def _write(self, batch: Any) -> None:
        names = [f"'{name}" if re.match(_FORMULA, name) else name for name in batch.schema.names]
        columns = list(map(_for_spreadsheets, batch.schema, batch.columns))
        options = pyarrow.csv.WriteOptions(include_header=not self._has_header)
        pyarrow.csv.write_csv(pa.record_batch(columns, names), self._file, options)
        self._has_header = True


def _for_spreadsheets(field: Any, column: Any) -> Any:
    refusal = CorkageError(f"CSV cannot hold the column {field.name!r}; write Parquet")
    # A duration, or a period of pandas's, would come out as a count of units that the file does not name.
    is_extension = isinstance(field.type, pa.ExtensionType) or b"ARROW:extension:name" in (field.metadata or {})
    if is_extension or pa.types.is_duration(field.type):
        raise refusal
    if NUMBER_TYPE in (field.metadata or {}) or pa.types.is_primitive(field.type):
        return column
    try:
        column = pc.cast(column, pa.string())
    except pa.ArrowException:
        raise refusal from None
    if pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NUMBER))
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
    return column


def _with_numbers(batch: Any) -> Any:
    """CSV keeps the text that numbers were read from, and other formats get the numbers."""
    types = [(field.metadata or {}).get(NUMBER_TYPE) for field in batch.schema]
    if not any(types):
        return batch
    columns = [each.cast(kind.decode()) if kind else each for each, kind in zip(batch.columns, types, strict=True)]
    return pa.record_batch(columns, batch.schema.names)


class ParquetWriter(Writer):
    """Batches are gathered, since a file of many small groups of rows is large and slow to read."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._batches: list[Any] = []
        self._size = 0
        self._writer: Any = None

    def _write(self, batch: Any) -> None:
        self._batches.append(_with_numbers(batch))
        self._size += batch.nbytes
        if self._size >= _ROW_GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        table, self._batches, self._size = pa.Table.from_batches(self._batches), [], 0
        # Floats hardly ever repeat, and finding that out would take half of the time.
        repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
        self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema, use_dictionary=repeating)
        self._writer.write_table(table)

    def finish(self) -> None:
        if self._batches:
            self._write_group()
        self._writer.close()


class JsonWriter(Writer):
    def _write(self, batch: Any) -> None:
        # Python's own times have no nanoseconds.
        columns = [
            each.cast(pa.string()) if pa.types.is_temporal(each.type) else each for each in _with_numbers(batch).columns
        ]
        try:
            rows = pa.record_batch(columns, batch.schema.names).to_pylist()
        except ValueError:
            raise CorkageError("JSON cannot hold one of its nested columns; write Parquet") from None
        self._file.write("".join(f"{json.dumps(row, default=str)}\n" for row in rows).encode())


@contextmanager
def writing(path: Path | None, *, as_json: bool) -> Iterator[Writer]:
    kind = JsonWriter if as_json else ParquetWriter if path and path.suffix.lower() == ".parquet" else CsvWriter
    with output_file(path) if path else nullcontext(sys.stdout.buffer) as file:
        yield (writer := kind(file))
        writer.finish()
