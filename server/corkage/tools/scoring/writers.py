"""Writes scored rows as CSV, Parquet or lines of JSON."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from corkage.errors import CorkageError
from corkage.runtime.output_files import output_file
from corkage.tools.scoring.blocks import Kept, spread
from corkage.tools.scoring.csv_numbers import rounded_rows
from corkage.tools.scoring.csv_source import NUMBER_TYPE
from corkage.tools.strict_json import json_line
from corkage_client.tables.answers import check_same_columns
from corkage_client.tables.frames import Columns

# A spreadsheet runs a cell that starts so as a formula.
_FORMULA = r"^\s*[-+=@]"
# A number, a telephone number, a mention and an item of a list start so too, but have nothing in them to run.
_HARMLESS = r"^ *([-+][\d.,]*([eE][-+]?\d+)? *|\+\d[\d ().-]*|(@|[-+][\d ])[\pL\pN _.,?@#']*)$"
_ROW_GROUP_BYTES = 2**25


class Writer:
    """Puts the answer's columns after the rows that they belong to."""

    # So many cells were marked as text.
    marked_cells = 0

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._answer_names: list[str] = []

    def add(self, kept: Kept, answer: Columns) -> None:
        self._answer_names = self._answer_names or list(answer)
        check_same_columns(self._answer_names, answer)
        fields: dict[str, Any] = {}
        own_names = set(kept.table.schema.names)
        for field in kept.table.schema:
            name = field.name
            # Neither Parquet nor JSON can hold a name twice.
            while name in fields or (name != field.name and name in own_names):
                name += "_"
            fields[name] = field.with_name(name)
        columns = [spread(pa.array(column), kept.places) for column in answer.values()]
        for name, column in zip(answer, columns, strict=True):
            # A table that is scored often has the true label, under the very name of the model's output.
            while name in fields:
                name = f"predicted_{name}"
            fields[name] = pa.field(name, column.type)
        schema = pa.schema(fields.values(), kept.table.schema.metadata)
        self._write(pa.record_batch([*kept.table.columns, *columns], schema=schema))

    def _write(self, batch: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self._file.flush()


class CsvWriter(Writer):
    _has_header = False
    _names: Sequence[str] = ()

    def _write(self, batch: Any) -> None:
        self._names = self._names or self._as_text(pa.array(batch.schema.names)).to_pylist()
        columns = list(map(self._for_spreadsheets, batch.schema, batch.columns))
        options = pyarrow.csv.WriteOptions(include_header=not self._has_header)
        pyarrow.csv.write_csv(pa.record_batch(columns, self._names), self._file, options)
        self._has_header = True

    def _for_spreadsheets(self, field: Any, column: Any) -> Any:
        refusal = CorkageError(f"CSV cannot hold the column {field.name!r}; write Parquet")
        if _is_bare_count(field):
            raise refusal
        if _number_type(field) or pa.types.is_primitive(field.type):
            return column
        try:
            return self._as_text(pc.cast(column, pa.string()))
        except pa.ArrowException:
            raise refusal from None

    def _as_text(self, column: Any) -> Any:
        if not pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
            return column
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _HARMLESS))
        self.marked_cells += pc.sum(is_formula).as_py()
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _is_bare_count(field: Any) -> bool:
    """A duration, or a period of pandas's, would come out as a count of units that the file does not name."""
    is_extension = isinstance(field.type, pa.ExtensionType) or b"ARROW:extension:name" in (field.metadata or {})
    return (is_extension and pa.types.is_integer(getattr(field.type, "storage_type", field.type))) or bool(
        pa.types.is_duration(field.type)
    )


def _number_type(field: Any) -> str:
    """CSV keeps the text that numbers were read from, and other formats get numbers of this type."""
    return str((field.metadata or {}).get(NUMBER_TYPE, b"").decode())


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


def _with_numbers(batch: Any) -> Any:
    if not any(map(_number_type, batch.schema)):
        return batch
    columns = batch.columns
    for position, field in enumerate(batch.schema):
        if kind := _number_type(field):
            texts, columns[position] = columns[position], columns[position].cast(kind)
            for row in rounded_rows(texts, columns[position]):
                raise CorkageError(
                    f"Parquet would round {texts[row].as_py():.60} in {field.name!r}; write CSV, or use --json"
                )
    return pa.record_batch(columns, batch.schema.names)


class JsonWriter(Writer):
    def _write(self, batch: Any) -> None:
        rows = zip(*map(_json_values, batch.schema, batch.columns), strict=True)
        names = batch.schema.names
        self._file.write("".join(f"{json_line(dict(zip(names, row, strict=True)))}\n" for row in rows).encode())


def _json_values(field: Any, column: Any) -> list[Any]:
    refusal = CorkageError(f"JSON cannot hold the column {field.name!r}; write Parquet")
    if _is_bare_count(field):
        raise refusal
    if kind := _number_type(field):
        values: list[Any] = (numbers := column.cast(kind)).to_pylist()
        for row in rounded_rows(column, numbers):
            exact = Decimal(column[row].as_py())
            values[row] = int(exact) if exact == int(exact) else column[row].as_py()
        return values
    try:
        # Python's own times have no nanoseconds.
        return list((column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist())
    except (ValueError, OverflowError):
        raise refusal from None


@contextmanager
def writing(path: Path | None, *, as_json: bool) -> Iterator[Writer]:
    kind = JsonWriter if as_json else ParquetWriter if path and path.suffix.lower() == ".parquet" else CsvWriter
    with output_file(path) if path else nullcontext(sys.stdout.buffer) as file:
        yield (writer := kind(file))
        writer.finish()
