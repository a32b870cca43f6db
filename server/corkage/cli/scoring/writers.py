"""Writes scored rows as CSV, Parquet or lines of JSON."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from corkage.cli.scoring.csv_source import HOLDS_NUMBERS
from corkage.errors import CorkageError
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
        fields, taken = list(kept.schema), {*kept.schema.names, *answer}
        columns = [pa.array(column) for column in answer.values()]
        for name, column in zip(answer, columns, strict=True):
            # A table that is scored often has the true label, under the very name of the model's output.
            if name in kept.schema.names:
                while name in taken:
                    name = f"predicted_{name}"
                taken.add(name)
            fields.append(pa.field(name, column.type))
        self._write(pa.record_batch([*kept.columns, *columns], schema=pa.schema(fields)))

    def _write(self, batch: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self._file.flush()


class CsvWriter(Writer):
    _has_header = False

    def _write(self, batch: Any) -> None:
        names = [f"'{name}" if re.match(_FORMULA, name) else name for name in batch.schema.names]
        columns = list(map(_for_spreadsheets, batch.schema, batch.columns))
        options = pyarrow.csv.WriteOptions(include_header=not self._has_header, batch_size=len(batch))
        pyarrow.csv.write_csv(pa.record_batch(columns, names), self._file, options)
        self._has_header = True


def _for_spreadsheets(field: Any, column: Any) -> Any:
    if field.metadata == HOLDS_NUMBERS or pa.types.is_primitive(field.type):
        return column
    try:
        column = pc.cast(column, pa.string())
    except pa.ArrowException:
        raise CorkageError(f"CSV cannot hold the column {field.name!r}, which is {field.type}; write Parquet") from None
    if pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NUMBER))
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
    return column


class ParquetWriter(Writer):
    """Batches are gathered, since a file of many small groups of rows is large and slow to read."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._batches: list[Any] = []
        self._size = 0
        self._writer: Any = None

    def _write(self, batch: Any) -> None:
        self._batches.append(batch)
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
        self._file.write("".join(f"{json.dumps(row, default=str)}\n" for row in batch.to_pylist()).encode())


@contextmanager
def writing(path: Path | None, *, as_json: bool) -> Iterator[Writer]:
    """A file takes its name only once it is whole, so a failure leaves any earlier one as it was."""
    writer: Writer
    if not path:
        yield (writer := (JsonWriter if as_json else CsvWriter)(sys.stdout.buffer))
        writer.finish()
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        file = draft.open("wb")
    except OSError as error:
        raise CorkageError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield (writer := (ParquetWriter if path.suffix.lower() == ".parquet" else CsvWriter)(file))
            writer.finish()
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
