"""Reads a Parquet file, or a folder of images, a block at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pyarrow as pa
import pyarrow.parquet

from corkage.cli.scoring.blocks import Block, Cells, order_note
from corkage.errors import CorkageError, printable
from corkage_client._tables.cells import input_arrays, takes_strings
from corkage_client._tables.frames import Arrow, objects
from corkage_client._tables.matching import Ports, check_width, match_columns

_BLOCK_BYTES, _MOST_BLOCK_ROWS, _SAMPLE_ROWS = 2**22, 2**15, 32
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
# A request holds its files in memory, however quickly the model answers.
_FILES_IN_A_BLOCK = 32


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
                yield Block(batch, cells, self._matches, input_arrays(cells, self._matches, self._ports))
                first_row += len(batch)


class ImageSource:
    """The images in a folder and in its subfolders, in the order of their paths."""

    def __init__(self, folder: Path, ports: Ports) -> None:
        if len(ports) != 1 or not takes_strings(port := next(iter(ports.values()))):
            raise CorkageError("a folder suits only a model with one input, which takes images")
        self._folder, self._port = folder, port
        files = sorted(_visible_files(folder))
        self._names = [name for name in files if name.lower().endswith(_IMAGE_SUFFIXES)]
        if not self._names:
            raise CorkageError("it holds no JPEG, PNG, WebP, TIFF or BMP file")
        self.rows, others = len(self._names), [name for name in files if not name.lower().endswith(_IMAGE_SUFFIXES)]
        self.notes = [
            f"{len(others)} of its files are no images by their names, and are left out, such as {name}"
            for name in others[:1]
        ]

    def blocks(self) -> Iterator[Block]:
        for start in range(0, self.rows, _FILES_IN_A_BLOCK):
            names = self._names[start : start + _FILES_IN_A_BLOCK]
            kept = pa.record_batch({"file": list(map(printable, names))})
            paths = objects([self._folder / name for name in names])
            if self._port.datatype == "BYTES":
                paths = paths.reshape(-1, *[1] * (len(self._port.shape) - 1))
            yield Block(kept, Cells(kept, start, self._names.__getitem__), {}, {self._port.name: paths})


def _visible_files(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> NoReturn:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A link to a folder on the way here would lead round in a circle.
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files if not name.startswith("."))
