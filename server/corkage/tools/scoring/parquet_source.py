"""Reads a Parquet file a block at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from corkage.errors import CorkageError
from corkage.tools.scoring.blocks import Block, Cells, order_note
from corkage_client.tables.batches import TableInputs
from corkage_client.tables.cells import input_arrays
from corkage_client.tables.frames import Arrow
from corkage_client.tables.matching import Ports, check_width, match_columns

_BLOCK_BYTES, _MOST_BLOCK_ROWS, _SAMPLE_ROWS = 2**22, 2**15, 32
# Other entries of a file's metadata, such as Spark's, list its columns and would hide the answer's from their readers.
_CARRIED_OVER = (b"PANDAS_ATTRS", b"geo")
_RANGE_INDEX = "__index_level_0__"


class ParquetSource:
    def __init__(self, path: Path, ports: Ports, chosen: Sequence[str] | None) -> None:
        self._file = _opened(path, "us" if _has_distant_times(path) else "ns")
        self._ports, self.rows = ports, self._file.metadata.num_rows
        if not self.rows:
            raise CorkageError("it has no rows")
        first = Arrow(sample := next(self._file.iter_batches(_SAMPLE_ROWS)))
        # The file's own sizes count a value that is repeated only once.
        self._row_bytes = sample.nbytes // len(sample)
        self._metadata, self._range = _carried_metadata(self._file.schema_arrow, self.rows)
        index = (self._file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        if not chosen and len(ports) == 1 and any(name in index for name in first.names if name not in ports):
            chosen = [name for name in first.names if name not in index]
        self._matches = match_columns(first, ports, chosen)
        check_width(first.names, self._matches, ports, "--columns")
        self.notes = order_note(first, self._matches)

    def blocks(self) -> Iterator[Block]:
        metadata, first_row = self._file.metadata, 0
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        rows = min(1 + _BLOCK_BYTES * self.rows // max(size, self._row_bytes * self.rows, 1), _MOST_BLOCK_ROWS)
        for group in range(metadata.num_row_groups):
            for batch in self._file.iter_batches(rows, [group], use_threads=False):
                cells = Cells(batch, first_row, lambda row: f"row {row} (counting from 0)")
                inputs = TableInputs(cells, self._matches, input_arrays(cells, self._matches, self._ports))
                yield Block(self._with_index(batch, first_row).replace_schema_metadata(self._metadata), inputs)
                first_row += len(batch)

    def _with_index(self, batch: Any, first_row: int) -> Any:
        if not self._range:
            return batch
        name, start, step = self._range
        return batch.append_column(name, pa.array(start + step * np.arange(first_row, first_row + len(batch))))


def _opened(path: Path, time_unit: str) -> Any:
    # Without the last two, the library would hold a whole group of rows, which may be the whole file.
    return pyarrow.parquet.ParquetFile(path, coerce_int96_timestamp_unit=time_unit, buffer_size=2**16, pre_buffer=False)


def _has_distant_times(path: Path) -> bool:
    """Spark writes times as INT96. Read in nanoseconds, one such as 9999-12-31 would turn into another."""
    file = _opened(path, "us")
    if not (names := [each.path for each in file.schema if each.physical_type == "INT96" and each.path == each.name]):
        return False
    columns = (column.cast(pa.int64()) for batch in file.iter_batches(columns=names) for column in batch.columns)
    return any((pc.max(pc.abs(column)).as_py() or 0) >= 2**63 // 1000 for column in columns)


def _carried_metadata(schema: Any, rows: int) -> tuple[dict[bytes, bytes], tuple[str, int, int] | None]:
    """What pandas needs to read the file's own columns back as they were.

    It keeps an evenly spaced index only there, so that gets a column. This also gives its name, start and step.
    """
    carried = {key: value for key, value in (schema.metadata or {}).items() if key in _CARRIED_OVER}
    if not (pandas := schema.pandas_metadata):
        return carried, None
    # pandas would try to make numbers or tuples of the answer's names too.
    if [level.get("pandas_type") for level in pandas.get("column_indexes", ())] != ["unicode"]:
        pandas["column_indexes"] = []
    spacing = None
    match pandas.get("index_columns"):
        case [{"kind": "range", "name": label, "start": start, "stop": stop, "step": step}]:
            if (label, start, step) != (None, 0, 1) and len(range(start, stop, step)) == rows:
                name = label if isinstance(label, str) and label not in schema.names else _RANGE_INDEX
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                pandas["columns"].append({"name": label, "field_name": name, **types})
                pandas["index_columns"], spacing = [name], (name, start, step)
    return carried | {b"pandas": json.dumps(pandas).encode()}, spacing
