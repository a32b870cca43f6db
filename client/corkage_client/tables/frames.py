"""One view of the tables of pandas, Polars and Arrow, and of lists of records. It imports none of those libraries."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corkage_client._errors import InvalidRequest
from corkage_client.wire.datatypes import Array

Columns = dict[str, Array]
NESTED = (list, tuple, np.ndarray)


class BadCell(InvalidRequest):
    """Its text names the row and the column."""


class Table(ABC):
    """A table to read columns from."""

    names: list[Any]
    rows: int

    @abstractmethod
    def column(self, position: int) -> Array:
        """An empty cell is None, or NaN among floats."""

    @abstractmethod
    def with_columns(self, columns: Columns) -> Any:
        """A table of the same kind, for the same rows, with only these columns."""

    def holds_lists(self, position: int) -> bool:
        cells = self.column(position)
        return cells.ndim > 1 or (bool(self.rows) and isinstance(cells[0], NESTED))

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def bad_cell(self, row: int, position: int, problem: str) -> BadCell:
        return BadCell(f"Invalid cell - {self.row_name(row)}, column {self.names[position]!r:.200}: {problem}")


class Records(Table):
    """The first record's keys give the columns their order."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._records, self.rows = records, len(records)
        for row, record in enumerate(records):
            if not isinstance(record, dict | Mapping):
                raise InvalidRequest(f"Invalid table - row {row} is a {type(record).__name__}, and row 0 a record")
        self.names = list({name: None for record in records for name in record})

    def column(self, position: int) -> Array:
        name = self.names[position]
        for row, record in enumerate(self._records):
            if name not in record:
                raise self.bad_cell(row, position, "the record has no such key")
        return objects([record[name] for record in self._records])

    def with_columns(self, columns: Columns) -> Any:
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


class _Pandas(Table):
    def __init__(self, frame: Any) -> None:
        self._frame, self.names, self.rows = frame, list(frame.columns), len(frame)

    def column(self, position: int) -> Array:
        series = self._frame.iloc[:, position]
        is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind != "O"
        return np.asarray(series.to_numpy() if is_plain else series.to_numpy(object, na_value=None))

    def with_columns(self, columns: Columns) -> Any:
        return sys.modules["pandas"].DataFrame(columns, index=self._frame.index, copy=True)

    def row_name(self, row: int) -> str:
        return f"row {self._frame.index[row : row + 1].tolist()[0]!r}"


class _Polars(Table):
    def __init__(self, frame: Any) -> None:
        self._frame, self.names, self.rows = frame, frame.columns, len(frame)

    def column(self, position: int) -> Array:
        series = self._frame.to_series(position)
        # NumPy has no integers of 128 bits, and those beside an empty cell would become floats.
        is_exact = not series.null_count() and "Int128" not in str(series.dtype)
        # NumPy's times have no zone, and would be moved to UTC.
        is_exact = is_exact and not getattr(series.dtype, "time_zone", None)
        return np.asarray(series.to_numpy()) if is_exact else objects(series.to_list())

    def with_columns(self, columns: Columns) -> Any:
        listed = {name: column.tolist() if column.dtype == object else column for name, column in columns.items()}
        return sys.modules["polars"].DataFrame(listed)


class Arrow(Table):
    def __init__(self, table: Any) -> None:
        self._table, self.names, self.rows = table, table.schema.names, len(table)

    def column(self, position: int) -> Array:
        column = self._table.column(position)
        # Integers beside an empty cell would become floats, and lose digits.
        is_exact = not column.null_count or sys.modules["pyarrow"].types.is_floating(column.type)
        # NumPy's times have no zone, and would be moved to UTC.
        is_exact = is_exact and not getattr(column.type, "tz", None)
        return np.asarray(column.to_numpy(zero_copy_only=False)) if is_exact else objects(column.to_pylist())

    def with_columns(self, columns: Columns) -> Any:
        return type(self._table).from_pydict(columns)


_KINDS: list[tuple[str, str, Any]] = [
    ("pandas", "DataFrame", _Pandas),
    ("polars", "DataFrame", _Polars),
    ("pyarrow", "Table", Arrow),
    ("pyarrow", "RecordBatch", Arrow),
]


def as_table(value: object) -> Table | None:
    """None if the value is no table. A library that the program has not imported cannot have made it."""
    if isinstance(value, list | tuple):
        return Records(value) if value and isinstance(value[0], Mapping) else None
    for library, class_name, view in () if type(value) is np.ndarray else _KINDS:
        if isinstance(value, getattr(sys.modules.get(library), class_name, ())):
            table: Table = view(value)
            return table
    return None


def objects(cells: Sequence[object]) -> Array:
    """An array with one element for each cell, even if the cells are lists."""
    return np.fromiter(cells, object, len(cells))
