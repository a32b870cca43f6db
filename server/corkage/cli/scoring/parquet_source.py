"""Reads a Parquet file a block at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet

from corkage.cli.scoring.blocks import Block, Cells, order_note
from corkage.errors import CorkageError
from corkage_client._tables.batches import TableInputs
from corkage_client._tables.cells import input_arrays
from corkage_client._tables.frames import Arrow
from corkage_client._tables.matching import Ports, check_width, match_columns

_BLOCK_BYTES, _MOST_BLOCK_ROWS, _SAMPLE_ROWS = 2**22, 2**15, 32


class ParquetSource:
    def __init__(self, path: Path, ports: Ports, chosen: Sequence[str] | None) -> None:
        # Without these two, the library would hold a whole group of rows, which may be the whole file.
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
        self._ports, self.rows = ports, self._file.metadata.num_rows
        if not self.rows:
            raise CorkageError("it has no rows")
        first = Arrow(sample := next(self._file.iter_batches(_SAMPLE_ROWS)))
        # The file's own sizes count a value that is repeated only once.
        self._row_bytes = sample.nbytes // len(sample)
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
                yield Block(batch, TableInputs(cells, self._matches, input_arrays(cells, self._matches, self._ports)))
                first_row += len(batch)
